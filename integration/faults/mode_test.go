package faults

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestRulesGoToTheModeWithTheStrongestClue(t *testing.T) {
	const (
		hint   = " -t mangle -N KUBE-IPTABLES-HINT;"
		canary = " -t mangle -N KUBE-KUBELET-CANARY;"
		ports  = " -t nat -N CNI-HOSTPORT-DNAT;"
		rule   = " -A INPUT -p tcp --dport 1 -j ACCEPT;"
		legacy = "iptables-legacy"
		nft    = "iptables-nft"
	)
	type row struct {
		sbin   Sbin
		setUp  string
		want   Store
		reason string
	}
	table(t, IptablesNFT, map[string]row{
		"hint in legacy":          {NFTDefault, legacy + hint + nft + ports + nft + rule, Legacy, "only legacy holds kubelet's hint"},
		"hint in nft":             {LegacyDefault, nft + hint + legacy + ports + legacy + rule, IptablesNFT, "only nft holds kubelet's hint"},
		"canary":                  {NFTDefault, legacy + canary + nft + ports, Legacy, "kubelet's hint"},
		"hint in IPv6 alone":      {NFTDefault, "ip6tables-legacy" + hint + nft + rule, Legacy, "kubelet's hint"},
		"hint in the wrong table": {NFTDefault, legacy + " -N KUBE-IPTABLES-HINT", IptablesNFT, "no rules decide it"},
		"hints on both sides":     {NFTDefault, legacy + hint + nft + hint + legacy + ports + nft + rule, Legacy, "only legacy holds CNI-HOSTPORT-DNAT"},
		"host ports in nft":       {LegacyDefault, nft + ports + legacy + rule, IptablesNFT, "only nft holds CNI-HOSTPORT-DNAT"},
		"any rule in legacy":      {NFTDefault, legacy + rule, Legacy, "only legacy holds rules"},
		"any rule in nft":         {LegacyDefault, nft + rule, IptablesNFT, "only nft holds rules"},
		"rules on both sides":     {LegacyDefault, nft + rule + legacy + rule, Legacy, "no rules decide it"},
		"an empty legacy table":   {NFTDefault, legacy + " -t nat -S", IptablesNFT, "no rules decide it"},
		"a native nftables rule":  {LegacyDefault, "nft 'table inet own { chain c { counter; }; }'", Legacy, "no rules decide it"},
	}, func(n *Node, r row) {
		n.Install(r.sbin)
		n.Sh(r.setUp)
		web := n.Pod("web")

		n.Add(web, port80, debug)

		expectIn(n, web, r.want)
		n.Contains(logged(n, "chose a back end").ModeReason, r.reason)
		n.Client.Expect(TCP(8080), "web:80")
	})
}

func TestIptablesModeOverridesKubeletsHint(t *testing.T) {
	Run(t, func(n *Node) {
		n.KubeletUses(IptablesNFT)
		web := n.Ghost("web")
		n.Add(web, port80, Config(`"iptablesMode": "legacy"`))
		expectIn(n, web, Legacy)
	})
}

func TestOnAnEmptyNodeTheHostsIptablesDecidesAndNotTheContainers(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80, n.InContainer(NFTOnly))
		expectIn(n, web, Legacy)
	})
}

// siderolabs/talos#9883
func TestRulesFollowKubeletFromAContainerInTheOtherMode(t *testing.T) {
	Each(t, func(n *Node) {
		n.KubeletUses(n.Store)
		runtime := n.InContainer(map[Store]Sbin{Legacy: NFTOnly, IptablesNFT: LegacyOnly}[n.Store])
		web := n.Pod("web")

		n.Add(web, port80, runtime)
		expectIn(n, web, n.Store)
		n.Client.Expect(TCP(8080), "web:80")

		n.Del(web, port80, runtime)
		expectIn(n, web, nowhere)
	}, Legacy, IptablesNFT)
}

func TestLegacyRulesThatCannotBeReadAreNotTakenForNone(t *testing.T) {
	Run(t, func(n *Node) {
		// The list is closed to others than its owner, and so to this caller.
		n.Sh("chmod 0 /proc/net/ip_tables_names")
		n.Add(n.Ghost("web"), port80, debug, Without("dac_override,-dac_read_search"))
		n.Contains(logged(n, "chose a back end").ModeReason, "unreadable", "ip_tables_names")
	})
}

func TestLookingCreatesNoTableInEitherMode(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Ghost("web")
		n.Call(Status, nil).OK()
		n.Call(GC, nil).OK()
		n.Call(Check, web, port80).Refused(internal, "stale-state", "are missing")
		n.Del(web, port80)
		Equal(n, "tables", n.Sh("cat /proc/net/ip{,6}_tables_names; nft list tables"), "")
	})
}

func TestASettledNodeCostsOneProcessForEachFamily(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Ghost("first"), port80, DualStack)
		n.Add(n.Ghost("second"), Map(8081, 80), DualStack, debug)
		if commands := ran(n); len(commands) != 2 {
			n.Errorf("ran %q", commands)
		}
	}, Legacy, IptablesNFT)
}
