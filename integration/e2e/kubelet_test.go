//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	manifestDir = "/etc/kubernetes/manifests"
	nodeName    = "node"
)

// With no API server, kubelet takes its pods from manifestDir.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: ` + criEndpoint + `
staticPodPath: ` + manifestDir + `
fileCheckFrequency: 1s
enableServer: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: "0%"}
`

// kubeletSysctls are machine-wide. kubelet refuses to start unless it can set them
// or they read like this, so plain files stand in for them.
var kubeletSysctls = map[string]string{
	"kernel/keys/root_maxbytes": "25000000",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
}

// kubelet is a running kubelet on its containerd.
type kubelet struct{ containerd }

func (c containerd) startKubelet(flags ...string) kubelet {
	c.Helper()
	env := c.unpacked("kubelet")
	for name, value := range kubeletSysctls {
		c.WriteFile("/run/sysctl/"+name, value, 0o644)
		c.Sh(fmt.Sprintf("mount --bind /run/sysctl/%s /proc/sys/%[1]s", name))
	}
	c.Sh("ln -s null /dev/kmsg; mkdir -p " + manifestDir)
	c.WriteFile("/etc/kubernetes/kubelet.yaml", kubeletConfig, 0o644)
	c.T.Log(strings.TrimSpace(c.Exec([]string{"kubelet", "--version"}, within(env)).OK().Stdout))
	words := []string{"kubelet", "--config", "/etc/kubernetes/kubelet.yaml", "--hostname-override", nodeName, "--node-ip", testbed.NodeV4}
	c.startDaemon("kubelet", env, append(words, flags...)...)
	return kubelet{c}
}

func (k kubelet) apply(name, manifest string) {
	k.Helper()
	k.WriteFile("/tmp/manifest", manifest, 0o644)
	k.Must(os.Rename("/tmp/manifest", manifestDir+"/"+name+".yaml"))
}

// createPod returns the sandbox's ID, once the pod's port 80 answers at the host port.
func (k kubelet) createPod(name string, hostPort int) string {
	k.Helper()
	k.apply(name, podManifest(name, hostPort))
	k.awaitAnswer(testbed.TCP(hostPort), name+":80")
	return k.sandboxOf(name + "-" + nodeName)
}

func podManifest(name string, hostPort int) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %[1]s}
spec:
  dnsPolicy: Default
  containers:
  - name: %[1]s
    image: %q
    args: ["%s"]
    ports: [{containerPort: 80, hostPort: %d}, {containerPort: 80, hostPort: %[4]d, protocol: UDP}]
`, name, responderImage, strings.Join(responderArgs(name), `", "`), hostPort)
}

func (k kubelet) deletePod(name string) {
	k.Helper()
	k.Must(os.Remove(manifestDir + "/" + name + ".yaml"))
}

// sandboxOf returns the ID of a running pod's sandbox.
func (k kubelet) sandboxOf(pod string) string {
	k.Helper()
	list, err := k.runtime.ListPodSandbox(k.Context(), &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{
		LabelSelector: map[string]string{"io.kubernetes.pod.name": pod},
		State:         &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
	}})
	k.Must(err)
	if len(list.Items) != 1 {
		k.Fatalf("want one sandbox for pod %s, got %v", pod, list.Items)
	}
	return list.Items[0].Id
}

func TestInstallFreesAPodThatKubeletCannotTerminate(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		k := h.startContainerd("unshare", "--mount", "--propagation", "slave").startKubelet()
		web := k.createPod("web", 8080)
		address := h.leases()

		// A library goes bad where containerd runs, and only there.
		h.Sh(fmt.Sprintf("nsenter --target %d --mount mount --bind /dev/null /usr/lib/*-linux-gnu/%s", k.pid, testbed.BrokenLibrary))
		k.deletePod("web")
		h.await("kubelet to fail again and again", func() bool {
			return strings.Count(h.read(k.logFile), "neither iptables nor ip6tables") >= 3
		})
		testbed.Equal(h.Node, "addresses held by the stuck pod", h.leases(), address)
		h.Contains(h.Rules(), web, address+":80")

		h.install()
		h.await("the pod's teardown to succeed", func() bool {
			return strings.Contains(h.read(k.logFile), `StopPodSandbox for \"`+web+`\" returns successfully`)
		})
		testbed.Equal(h.Node, "portmap-shim tore the pod down", h.shimServed(testbed.Del, web), true)
		h.expectNoPodLeft()

		next := k.createPod("next", 8080)
		h.Contains(h.Rules(h.Store), next)
	})
}
