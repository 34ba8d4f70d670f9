//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const criEndpoint = "unix:///run/containerd/containerd.sock"

const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + responderImage + `"
# Lowering a score takes CAP_SYS_RESOURCE, and loading a profile would change the machine.
restrict_oom_score_adj = true
disable_apparmor = true
# With cgroup v2, the tests' cgroup has no controllers to set limits with.
disable_cgroup = true
`

// containerd is a running containerd, driven over CRI as kubelet drives it.
type containerd struct {
	host
	daemon
	env     []string
	runtime cri.RuntimeServiceClient
	images  cri.ImageServiceClient
}

// startContainerd starts one through the words, if any are given.
func (h host) startContainerd(via ...string) containerd {
	h.Helper()
	return h.startContainerdIn(h.unpacked("containerd"), via...)
}

// startContainerd2 takes runc from Debian's packages.
func (h host) startContainerd2(via ...string) containerd {
	h.Helper()
	env := h.unpacked("containerd")
	env[0] = strings.Replace(env[0], ":", ":"+h.fetched("containerd2")+"/bin:", 1)
	return h.startContainerdIn(env, via...)
}

func (h host) startContainerdIn(env []string, via ...string) containerd {
	h.Helper()
	h.WriteFile("/etc/containerd/config.toml", containerdConfig, 0o644)
	conn, err := grpc.NewClient(criEndpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	h.Must(err)
	c := containerd{h, h.startDaemon("containerd", env, append(via, "containerd")...), env, cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)}
	h.await("containerd to answer", func() bool {
		version, err := c.runtime.Version(h.Context(), &cri.VersionRequest{})
		if err == nil {
			h.T.Log(version.RuntimeName, version.RuntimeVersion)
		}
		return err == nil
	})
	c.load(h.packResponder(), responderImage)
	return c
}

func (c containerd) load(archive, image string) {
	c.Helper()
	c.Exec([]string{"ctr", "--namespace", "k8s.io", "images", "import", archive}, within(c.env)).OK()
	c.await("the image "+image, func() bool {
		status, _ := c.images.ImageStatus(c.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: image}})
		return status.GetImage() != nil
	})
}

// servedPorts is how many ports a test pod answers on, from 80 up.
const servedPorts = 100

func responderArgs(name string) []string { return []string{name, "80", strconv.Itoa(servedPorts)} }

// runPod returns the sandbox's ID, once the first of the ports answers.
func (c containerd) runPod(name string, ports ...testbed.Port) string {
	c.Helper()
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: name, Namespace: "default", Uid: name},
		Linux:    &cri.LinuxPodSandboxConfig{},
	}
	for _, port := range ports {
		config.PortMappings = append(config.PortMappings, &cri.PortMapping{
			Protocol: cri.Protocol(cri.Protocol_value[strings.ToUpper(port.Protocol)]),
			HostPort: int32(port.Host), ContainerPort: int32(port.Container), HostIp: port.HostIP,
		})
	}
	pod, err := c.runtime.RunPodSandbox(c.Context(), &cri.RunPodSandboxRequest{Config: config})
	c.Must(err)
	container, err := c.runtime.CreateContainer(c.Context(), &cri.CreateContainerRequest{
		PodSandboxId: pod.PodSandboxId, SandboxConfig: config,
		Config: &cri.ContainerConfig{
			Metadata: &cri.ContainerMetadata{Name: name}, Image: &cri.ImageSpec{Image: responderImage},
			Args: responderArgs(name), Linux: &cri.LinuxContainerConfig{},
		},
	})
	c.Must(err)
	_, err = c.runtime.StartContainer(c.Context(), &cri.StartContainerRequest{ContainerId: container.ContainerId})
	c.Must(err)
	c.awaitAnswer(testbed.TCP(ports[0].Host), fmt.Sprintf("%s:%d", name, ports[0].Container))
	return pod.PodSandboxId
}

func (c containerd) removePod(id string) {
	c.Helper()
	_, err := c.runtime.StopPodSandbox(c.Context(), &cri.StopPodSandboxRequest{PodSandboxId: id})
	c.Must(err)
	_, err = c.runtime.RemovePodSandbox(c.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: id})
	c.Must(err)
}

// networkOf returns a sandbox's network namespace.
func (c containerd) networkOf(sandbox string) testbed.Place {
	c.Helper()
	status, err := c.runtime.PodSandboxStatus(c.Context(), &cri.PodSandboxStatusRequest{PodSandboxId: sandbox, Verbose: true})
	c.Must(err)
	place := c.Self
	place.Netns = fmt.Sprintf("/proc/%d/ns/net", testbed.Decode[struct{ PID int }](c.Node, status.Info["info"]).PID)
	return place
}

// awaitPlugin waits until a new pod would get the plugin, by the conflist that containerd has loaded or under stock's name.
func (c containerd) awaitPlugin(want plugin) {
	c.Helper()
	c.await("containerd to load "+string(want), func() bool {
		status, err := c.runtime.Status(c.Context(), &cri.StatusRequest{Verbose: true})
		c.Must(err)
		isNamed := strings.Contains(status.Info["cniconfig"], fmt.Sprintf(`"type":%q`, shim))
		isInPlace := c.TrySh("cmp "+binDir+"/portmap "+testbed.StockPortmap).Exit != 0
		return (isNamed || isInPlace) == (want == shim)
	})
}
