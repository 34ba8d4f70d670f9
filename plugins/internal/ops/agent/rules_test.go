package agent

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// However busy kube-proxy is, only a change to a watched chain is sure of a pass at once.
func TestReloadsAreToldFromEverydayCommits(t *testing.T) {
	type change struct {
		script string
		want   netfilter.Change
	}
	iptables := []change{
		{"true", netfilter.Unchanged},
		{"STORE -t nat -N KUBE-SVC-1; STORE -t nat -A KUBE-SERVICES -j KUBE-SVC-1", netfilter.RulesetChanged},
		{"STORE -t filter -A INPUT -j ACCEPT", netfilter.RulesetChanged},
		{"STORE -t nat -F PREROUTING", netfilter.WatchedChainChanged},
		{"STORE -t nat -F POSTROUTING", netfilter.WatchedChainChanged},
		{"STORE -t filter -F", netfilter.WatchedChainChanged},
		{`printf '*nat\nCOMMIT\n' | STORE-restore`, netfilter.WatchedChainChanged},
	}
	changes := map[testbed.Store][]change{
		testbed.Legacy:      iptables,
		testbed.IptablesNFT: append([]change{{"STORE-save | STORE-restore", netfilter.WatchedChainChanged}}, iptables...),
		testbed.Nftables: {
			{"nft add table ip kube-proxy", netfilter.RulesetChanged},
			{"nft flush chain ip cni_hostport hostports", netfilter.WatchedChainChanged},
			{"nft flush chain ip cni_hostport masquerading", netfilter.WatchedChainChanged},
			{"nft flush chain ip cni_hostport prerouting", netfilter.WatchedChainChanged},
			{"nft flush ruleset", netfilter.WatchedChainChanged},
		},
	}
	testbed.Each(t, func(n *testbed.Node) {
		if n.Store != testbed.Nftables {
			n.KubeletUses(n.Store)
			n.Sh(string(n.Store) + " -A FORWARD -j ACCEPT")
		}
		n.Add(n.Pod("a"), testbed.Map(8080, 80))
		watcher := netfilter.Watcher{Chains: sharedChains()}
		watcher.Poll()
		for _, c := range changes[n.Store] {
			n.Sh(strings.ReplaceAll(c.script, "STORE", string(n.Store)))
			testbed.Equal(n, "the change after "+c.script, watcher.Poll(), c.want)
		}
	})
}
