//go:build matrix

package kernel

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestWithoutANeededModuleEverythingNamesIt(t *testing.T) {
	needed := map[Store][]string{
		Legacy:      {"ip_tables", "iptable_nat", "xt_nat", "xt_mark", "xt_conntrack"},
		IptablesNFT: {"nft_compat", "nft_chain_nat", "xt_multiport", "xt_MASQUERADE"},
		Nftables:    {"nft_chain_nat", "nft_nat", "nft_masq", "nft_fib_ipv4", "nft_ct"},
	}
	for _, store := range Stores {
		for _, module := range needed[store] {
			t.Run(string(store)+"/"+module, func(t *testing.T) {
				fresh(t, store, []string{module}, func(n *Node) {
					expectRefusal(n, n.Pod("web"), network(n, pinned[store]), module)
				})
			})
		}
	}
}

func TestWithoutAModuleOfIptablesNftablesStandsIn(t *testing.T) {
	for store, module := range map[Store]string{Legacy: "iptable_nat", IptablesNFT: "xt_mark"} {
		t.Run(string(store), func(t *testing.T) {
			fresh(t, store, []string{module}, func(n *Node) {
				web := n.Pod("web")
				n.Call(Status, nil).OK()
				n.Contains(n.Add(web, port80).Stderr, module)
				n.Client.Expect(TCP(8080), "web:80")
				web.Expect(TCP(8080), "web:80")
			})
		})
	}
}

func TestWithoutAnIPv6ModuleOnlyIPv6PodsAreRefused(t *testing.T) {
	for store, module := range map[Store]string{Legacy: "ip6table_nat", Nftables: "nft_fib_ipv6"} {
		t.Run(string(store), func(t *testing.T) {
			fresh(t, store, []string{module}, func(n *Node) {
				web, keys := n.Pod("web"), network(n, pinned[store])
				expectFailure(n, "ADD", n.Call(Add, web, keys, port80, DualStack), internal, module)

				n.Call(Status, nil, keys).OK()
				n.Add(web, keys, port80)
				n.Client.Expect(TCP(8080), "web:80")
			})
		})
	}
}

func TestWithoutModulesThatTheOptionsDoNotUseAllIsWell(t *testing.T) {
	unused := map[Store][]string{
		Legacy:      {"xt_mark", "xt_MASQUERADE", "xfrm_user"},
		IptablesNFT: {"xt_mark", "xt_MASQUERADE", "ip_tables", "ip6_tables"},
		Nftables:    {"nft_masq", "nft_ct", "nft_compat", "x_tables", "ip_tables", "ip6_tables", "xt_mark", "xt_nat"},
	}
	for _, store := range Stores {
		t.Run(string(store), func(t *testing.T) {
			fresh(t, store, unused[store], func(n *Node) {
				web, keys := n.Pod("web"), network(n, pinned[store], `"snat": false`)
				Equal(n, "doctor's errors", doctor(n, "error"), "")
				n.Call(Status, nil, keys).OK()
				Equal(n, "ADD's warnings", n.Add(web, keys, port80, DualStack).Stderr, "")
				n.Client.Expect(TCP(8080), "web:80")
				n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
				Equal(n, "DEL's warnings", n.Del(web, keys, port80).Stderr, "")
			})
		})
	}
}

func TestWithoutXfrmLoopbackStaysClosedAndTheModuleIsNamed(t *testing.T) {
	fresh(t, Legacy, []string{"xfrm_user"}, func(n *Node) {
		web, keys := n.Pod("web"), network(n, pinned[Legacy])
		n.Contains(n.Add(web, keys, port80).Stderr, "kernel-unsupported", "xfrm_user")
		n.Client.Expect(TCP(8080), "web:80")
		Equal(n, "route_localnet", n.Sh("cat /proc/sys/net/ipv4/conf/br0/route_localnet"), "0\n")
		n.Contains(doctor(n, ""), "xfrm_user")
		n.Call(Status, nil, keys).OK()
	})
}

func TestWithoutConntrackNetlinkUDPWorksAndTheModuleIsNamed(t *testing.T) {
	const module = "nf_conntrack_netlink"
	fresh(t, Nftables, []string{module}, func(n *Node) {
		web, keys := n.Pod("web"), network(n, pinned[Nftables])
		n.Add(n.Pod("older"), keys, port80.UDP())
		n.Client.Expect(UDP(8080), "older:80")

		warnings := n.Add(web, keys, port80.UDP()).Stderr
		n.Contains(warnings, "kernel-unsupported", module)
		n.Lacks(warnings, "unknown")
		n.Client.Expect(UDP(8080), "web:80")
		n.Contains(doctor(n, ""), module)

		n.Del(web, keys, port80.UDP())
		Equal(n, "rules after DEL", n.Holds(web, Nftables), false)
	})
}

// The node's plain iptables is in nft mode, as Debian's is, and cannot work.
func TestWithoutNftablesLegacyIsUsedOrSuggested(t *testing.T) {
	fresh(t, IptablesNFT, []string{"nf_tables"}, func(n *Node) {
		web, keys := n.Pod("web"), network(n)
		n.Call(Status, nil, keys).OK()
		n.Add(web, keys, port80)
		n.Client.Expect(TCP(8080), "web:80")
		Equal(n, "rules in legacy", n.Holds(web, Legacy), true)
		Equal(n, "doctor's errors", doctor(n, "error"), "")

		for _, verb := range []Verb{Add, Check, Del} {
			if requests := moduleRequests(n, func() { n.Call(verb, web, keys, port80).OK() }); len(requests) > 1 {
				n.Errorf("one %s made the kernel run modprobe for %s", verb, requests)
			}
		}
		for _, store := range []Store{IptablesNFT, Nftables} {
			n.Call(Add, web, Config(pinned[store]), port80).Refused(internal, "kernel-unsupported: ", "nf_tables", "legacy")
		}
	})
}
