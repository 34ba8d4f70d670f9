package operating

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// inImage runs a command as the agent's image does: it has the node's network, and the node's files only below /host.
func inImage(n *testbed.Node, unshare ...string) testbed.Option {
	n.Sh("mkdir -p /run/image/{host,proc,dev}; cp " + testbed.Shim + " /run/image")
	words := append([]string{"unshare", "--mount"}, unshare...)
	return testbed.Via(append(words, "sh", "-ec", `mount --rbind / /run/image/host; mount -t proc proc /run/image/proc
		exec setpriv --bounding-set -sys_admin unshare --root /run/image "$@"`, "image")...)
}

func TestACommandThatCannotSeeTheNodeSaysSoAndChangesNothing(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		for place, c := range map[string]struct {
			via          testbed.Option
			words, names string
		}{
			"a container":                {inImage(n, "--pid", "--fork"), "/portmap-shim", "--host-root"},
			"a container with hostPID":   {inImage(n), "/portmap-shim", "--host-root"},
			"a wrong --host-root":        {inImage(n, "--pid", "--fork"), "/portmap-shim --host-root=/dev", "--host-root"},
			"another network namespace":  {testbed.Via("unshare", "--net"), testbed.Shim, "hostNetwork"},
			"a pod without hostNetwork ": {inImage(n, "--pid", "--fork", "--net"), "/portmap-shim --host-root=/host", "hostNetwork"},
		} {
			for _, command := range []string{"doctor", "list", "explain 8080", "repair --remove " + pod.ID, "install", "uninstall"} {
				reply := n.Exec(strings.Fields(c.words+" "+command), c.via)
				testbed.Equal(n, "exit status of "+command+" in "+place, reply.Exit, 1)
				testbed.Equal(n, "its output", reply.Stdout, "")
				n.Contains(reply.Stderr, "cannot see the node", c.names)
			}
		}
		n.Client.Expect(webPort, "a:80")
	})
}

func TestTheEnvironmentOfTheAgentsContainerStandsForTheFlags(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.ReloadFirewall()
		image := inImage(n, "--pid", "--fork")
		n.Exec([]string{"/portmap-shim", "repair"}, image, testbed.Env("PORTMAP_SHIM_HOST_ROOT", "/host")).OK()
		n.Client.Expect(webPort, "a:80")

		list := n.Exec([]string{"/portmap-shim", "list", "--host-root=/host"}, image, testbed.Env("PORTMAP_SHIM_HOST_ROOT", "/nowhere"))
		n.Contains(list.OK().Stdout, "8080", "live")
	})
}

// The testbed's uplink is a veth, as that of a node under kind is.
func TestANodeWithNoPodsIsSeen(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Exec([]string{testbed.Shim, "list"}, n.InContainer(testbed.NFTDefault, "mount -t tmpfs none /run/netns"),
			testbed.Via("unshare", "--pid", "--fork", "--mount-proc")).OK()
	})
}
