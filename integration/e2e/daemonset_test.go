//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	daemonSetName = "portmap-shim"
	productImage  = "localhost/portmap-shim:latest"

	agentCapabilities = 1<<unix.CAP_SYS_CHROOT | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_SYS_PTRACE
)

func TestDaemonSetInstallsAndKeepsTheNodeInRepair(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		k := h.startContainerd().startKubelet()
		// These two have no runtime, whose next call would do repair's work.
		stuck, crashed := h.Pod("stuck"), h.Pod("crashed")
		daemonSet := h.read(testbed.CheckoutDir + "/conf/daemonset.yaml")
		k.buildImage()
		k.rollOut(daemonSet)
		k.awaitPlugin(shim)
		testbed.Equal(h.Node, "the conflist", h.read(conflistFile), conflist(stock))

		web := k.createPod("web", 8080)
		testbed.Equal(h.Node, "portmap-shim added the pod", h.shimServed(testbed.Add, web), true)
		h.ReloadFirewall()
		k.awaitRepair("restored the rules for 8080/tcp, 8080/udp of pod default/web-" + nodeName)
		// Legacy tables are emptied one by one, so that line may be of a repair before the last of them.
		h.awaitAnswer(testbed.TCP(8080), "web:80")
		h.Self.Expect(testbed.TCP(8080).At("127.0.0.1"), "web:80")
		h.Contains(h.Rules(h.Store), web)

		installed := testbed.Plugin(binDir + "/" + string(shim))
		h.Add(stuck, installed, testbed.Map(8081, 80))
		h.Add(crashed, installed, testbed.Map(8082, 80))
		crashed.Kill()
		h.Del(stuck, installed, testbed.Without("net_admin"))
		wrapped := h.leaveWrappedTeardownPending()
		k.awaitRepair("finished the teardown in bridge of container " + wrapped.ID[:12])
		k.awaitRepair("finished the teardown of container " + stuck.ID[:12])
		k.awaitRepair("removed the rules for 8082/tcp of container " + crashed.ID[:12])
		h.Lacks(h.Rules(), stuck.ID, crashed.ID, wrapped.ID)
		files := h.Sh("grep --recursive '' " + testbed.DataDir + " /var/lib/cni/networks")
		h.Contains(files, web)
		h.Lacks(files, stuck.ID, crashed.ID, wrapped.ID)
		h.Client.Expect(testbed.TCP(8080), "web:80")

		h.Contains(h.Log(), "restored the rules")
		h.Lacks(h.Log(), "state is not kept")
		k.expectLittlePrivilege()

		k.rollOut(strings.Replace(daemonSet, "- --install", "- --uninstall", 1))
		k.awaitPlugin(stock)
		h.Client.Expect(testbed.TCP(8080), "web:80")
	})
}

// leaveWrappedTeardownPending adds a pod through a wrapped bridge, and deletes it with no right to.
func (h host) leaveWrappedTeardownPending() *testbed.Pod {
	h.Helper()
	pod := h.BarePod("wrapped")
	call := []testbed.Option{
		testbed.Plugin(binDir + "/iptables-shim"), testbed.Env("CNI_PATH", binDir),
		testbed.Config(`"name": "wrapped", "prevResult": null, "delegate": {"type": "bridge", "bridge": "cni1", "ipMasq": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.90.0.0/24"}]]}}`),
	}
	h.Add(pod, call...)
	h.Contains(h.Rules(), pod.ID)
	h.Del(pod, append(call, testbed.Without("net_admin"))...)
	return pod
}

func (k kubelet) buildImage() {
	k.Helper()
	p := k.setUpPodman()
	k.Sh("mkdir -p /run/context/dist/bin; cp -r " + testbed.ProductDir + " /run/context/dist/bin/" + runtime.GOARCH)
	p.do("build", "--file", testbed.CheckoutDir+"/conf/Containerfile", "--tag", productImage, "/run/context")
	p.do("save", "--output", "/tmp/product.tar", productImage)
	k.load("/tmp/product.tar", productImage)
}

// rollOut runs the pod that a DaemonSet's controller would make, in place of any earlier one.
func (k kubelet) rollOut(manifest string) {
	k.Helper()
	earlier := k.agentProcess()
	var daemonSet struct {
		Spec struct{ Template struct{ Spec yaml.Node } }
	}
	// A static pod has no service account, so this agent also shows that it works without the API.
	manifest = manifest[strings.LastIndex(manifest, "\n---\n"):]
	manifest = strings.Replace(manifest, "serviceAccountName: "+daemonSetName, "", 1)
	k.Must(yaml.Unmarshal([]byte(manifest), &daemonSet))
	spec, err := yaml.Marshal(map[string]*yaml.Node{"spec": &daemonSet.Spec.Template.Spec})
	k.Must(err)
	k.Cleanup(func() {
		if k.Failed() {
			k.Logf("the DaemonSet's pod said:\n%s", k.outputOf("*"))
		}
	})
	k.apply(daemonSetName, fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s, namespace: kube-system}\n%s", daemonSetName, spec))
	k.await("the agent to start", func() bool { return !slices.Contains([]string{"", earlier}, k.agentProcess()) })
}

// outputOf returns what `kubectl logs` would show for a container of the DaemonSet's pod.
func (k kubelet) outputOf(container string) (text string) {
	files, _ := filepath.Glob("/var/log/pods/kube-system_" + daemonSetName + "-*/" + container + "/*.log")
	for _, file := range files {
		part, _ := os.ReadFile(file) // kubelet removes those of old attempts
		text += string(part)
	}
	return text
}

func (k kubelet) awaitRepair(line string) {
	k.Helper()
	k.await(fmt.Sprintf("repair to say %q", line), func() bool { return strings.Contains(k.outputOf("agent"), line) })
}

// agentProcess returns the process's folder in /proc; empty if it does not run.
func (k kubelet) agentProcess() string {
	if pid := strings.TrimSpace(k.TrySh("pgrep --oldest --full '^/portmap-shim-agent --(un)?install'").Stdout); pid != "" {
		return "/proc/" + pid
	}
	return ""
}

func (k kubelet) expectLittlePrivilege() {
	k.Helper()
	process := k.agentProcess()
	k.Contains(k.read(process+"/status"), fmt.Sprintf("CapBnd:\t%016x", agentCapabilities), "NoNewPrivs:\t1")
	testbed.Equal(k.Node, "it has a PID namespace of its own", k.Sh("readlink "+process+"/ns/pid") != k.Sh("readlink /proc/1/ns/pid"), true)
	k.Contains(k.TrySh("touch "+process+"/root/file").Stderr, "Read-only file system")
	mounts := k.read(process + "/mountinfo")
	k.Contains(mounts, "/host/run/netns/cni-")
	k.Lacks(mounts, "/host/run/netns/crashed")
}
