//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const podmanConfig = `[containers]
# Raising a limit takes CAP_SYS_RESOURCE, and loading a profile would change the machine.
default_ulimits = []
apparmor_profile = "unconfined"
# With cgroup v2, the tests' cgroup has no controllers to set limits with.
pids_limit = 0
[network]
network_backend = "cni"
cni_plugin_dirs = ["` + binDir + `"]
default_network = "` + testbed.Network + `"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
conmon_env_vars = [%q, %q]
`

const anyImagePolicy = `{"default": [{"type": "insecureAcceptAnything"}]}`

// podman is podman with its CNI back end.
type podman struct {
	host
	env []string
}

func (h host) setUpPodman() podman {
	h.Helper()
	env := h.unpacked("podman")
	h.WriteFile("/etc/containers/containers.conf", fmt.Sprintf(podmanConfig, env[0], env[1]), 0o644)
	h.WriteFile("/etc/containers/policy.json", anyImagePolicy, 0o644)
	p := podman{h, env}
	h.T.Log(p.do("--version"))
	p.do("load", "--input", h.packResponder())
	return p
}

func (p podman) do(words ...string) string {
	p.Helper()
	return strings.TrimSpace(p.Exec(append([]string{"podman"}, words...), within(p.env)).OK().Stdout)
}

// run returns the container's ID, once its port 80 answers at the host port.
func (p podman) run(name string, hostPort int, flags ...string) string {
	p.Helper()
	words := append([]string{"run", "--detach", "--pull", "never", "--publish", fmt.Sprintf("%d:80", hostPort)}, flags...)
	id := p.do(append(append(words, responderImage), responderArgs(name)...)...)
	p.awaitAnswer(testbed.TCP(hostPort), name+":80")
	return id
}

func TestPodmanContainerHasItsPortsUntilItIsRemoved(t *testing.T) {
	inBothModes(t, shim, func(h host) {
		p := h.setUpPodman()
		publishRange := fmt.Sprintf("--publish=%d-%d:80-%d/udp", udpRange, udpRange+servedPorts-1, 80+servedPorts-1)

		web := p.run("web", 8080, publishRange)
		h.Self.Expect(testbed.TCP(8080).At("127.0.0.1"), "web:80")
		h.expectUDPRange("web")
		h.Contains(h.Rules(h.Store), web)

		p.do("rm", "--force", web)
		h.Client.Expect(testbed.TCP(8080), testbed.Nobody)
		h.expectNoPodLeft()

		// The client's UDP flows are the same ones as before.
		p.run("next", 8080, publishRange)
		h.expectUDPRange("next")
	})
}

// podman gives DEL the configuration that ADD had, so only stock's name reaches older containers.
func TestPodmanWithBrokenIptablesCleansUpAfterInstall(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		h.WriteFile(conflistFile, withWholeChain(conflist(stock)), 0o644)
		p := h.setUpPodman()
		before, after := p.run("before", 8080), p.run("after", 8081)
		h.breakRuntimesIptables()

		h.Exec([]string{"podman", "rm", "--force", before}, within(p.env)) // its status depends on whether conmon cleans up first
		h.install()
		p.do("rm", "--force", after)

		h.Contains(h.Rules(), before)
		h.Lacks(h.Rules(), after, "8081", "10.89.0.3")
		h.Lacks(h.leases(), "10.89.0.3")
	})
}
