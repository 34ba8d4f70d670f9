package faults

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestAKernelWithoutNftablesWorksInLegacyWithNoWarning(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		// This kernel cannot clear flows either, which is worth a warning if it has any. A new link's multicast reports would be some.
		n.Sh("for chain in PREROUTING OUTPUT; do iptables-legacy -t raw -A $chain -d 224.0.0.0/4 -j CT --notrack; done")
		n.Denying(NoNftables, func() {
			for _, verb := range []Verb{Add, Check, Status, GC, Del} {
				Equal(n, string(verb)+"'s warnings", n.Call(verb, web, port80).OK().Stderr, "")
			}
			n.Call(Add, web, port80, Config(`"backend": "nftables"`)).Refused(internal, "kernel-unsupported: ", "nf_tables")
		})
		expectIn(n, web, nowhere)
	})
}

func TestWithoutNftablesAPlainIptablesInNftModeGivesWayToLegacy(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Denying(NoNftables, func() { n.Add(web, port80) })
		expectIn(n, web, Legacy)
	})
}

func TestWithNeitherBackEndBothCausesAreGiven(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.KubeletUses(Legacy)
		n.Install(Broken)
		web := n.Ghost("web")
		n.Denying(NoNftables, func() {
			n.Call(Add, web, port80).Refused(internal, "binary-broken: ", BrokenLibrary, "also kernel-unsupported: ")
			n.Call(Status, nil).Refused(notAvailable, "binary-broken: ", "also kernel-unsupported: ")
			Equal(n, "DEL's warnings", n.Del(web, port80).Stderr, "")
		})
	})
}

func TestAKernelWithoutIPv6IsWorthNoWarning(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Ghost("web")
		n.Denying(NoIPv6, func() {
			for _, verb := range []Verb{Add, Check, Status, GC, Del} {
				Equal(n, string(verb)+"'s warnings", n.Call(verb, web, port80).OK().Stderr, "")
			}
		})
	})
}

func TestASeccompFilterIsNotTakenForAMissingCapability(t *testing.T) {
	Run(t, func(n *Node) {
		_, hostRoot := hostAt(n)
		n.Install(Empty)
		web := n.Ghost("web")
		n.Denying(NoUnshare, func() {
			n.Call(Add, web, port80, hostRoot, onlyIptables).Refused(internal, "permission-denied: ", "seccomp filter", "Unconfined")
		})
	})
}
