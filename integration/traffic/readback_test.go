package traffic

import (
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// filterRestore passes the input of the node's restore tools through a command.
func filterRestore(n *Node, filter string) {
	mode := strings.TrimPrefix(string(n.Store), "iptables-")
	n.Install(map[Store]Sbin{Legacy: LegacyOnly, IptablesNFT: NFTOnly}[n.Store])
	n.Sh("rm /usr/sbin/ip*tables-" + mode + "*")
	for _, family := range []string{"iptables", "ip6tables"} {
		tool := ToolDir + "/" + family + "-" + mode + "-restore"
		n.WriteFile("/usr/sbin/"+family+"-restore", "#!/bin/sh\n[ \"$1\" = --version ] && exec "+tool+" --version\n"+filter+" | "+tool+" \"$@\"\n", 0o755)
	}
}

func TestAddDoesNotTrustAnExitStatus(t *testing.T) {
	for name, filter := range map[string]string{
		"nothing is written":       "true",
		"the DNAT is dropped":      "grep -v -e '-j DNAT'",
		"the jump is dropped":      "grep -v multiport",
		"an entry rule is dropped": "grep -v PREROUTING",
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				filterRestore(n, filter)
				pod := n.Pod("a")
				n.Call(Add, pod, web, DualStack, Config(`"backend": "iptables"`)).Refused(999, "binary-broken", "was accepted")
				Equal(n, "holds the pod", n.Holds(pod), false)

				n.Contains(n.Add(pod, web, DualStack).Stderr, "the rules go to nftables")
				expectWeb(n, "a:80")
			}, Legacy, IptablesNFT)
		})
	}
}

func TestRepairDoesNotTrustAnExitStatus(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("a"), web, DualStack, Config(`"backend": "iptables"`))
		n.ReloadFirewall()
		filterRestore(n, "true")
		reply := n.Command("repair")
		Equal(n, "exit status", reply.Exit, 1)
		n.Contains(reply.Stdout, "could not restore", "binary-broken")
	}, Legacy, IptablesNFT)
}

func TestDelDoesNotTrustAnExitStatus(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web, DualStack)
		filterRestore(n, "true")
		n.Contains(n.Del(pod, web, DualStack).Stderr, "binary-broken", "are still there")
		expectWeb(n, Nobody)

		n.Install(LegacyDefault)
		repair(n)
		Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestRepeatedAddThatCannotReadLeavesTheWorkingRules(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod, pinned := n.Pod("a"), Config(`"backend": "iptables", "iptablesMode": "legacy", "timeout": "1s"`)
		n.Add(pod, web, pinned)
		n.Denying(NoMemoryForLegacy, func() { Equal(n, "exit status", n.Call(Add, pod, web, pinned).Exit, 1) })
		Equal(n, "repair", repair(n), "Nothing needs repair.\n")
		n.Client.Expect(TCP(8080), "a:80")
	})
}
