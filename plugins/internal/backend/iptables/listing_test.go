package iptables

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

var foreignRules = []string{
	"-i br0 -o veth+", "! -i br0", "-m limit", "-g EMPTY", "-j EMPTY", "-m mark --mark 1", "-p sctp --dport 90",
	"-p tcp --dport 80:90 -j ACCEPT", "-p tcp ! --dport 22", "-p udp --sport 53", "-p tcp -m multiport --dports 1:9",
	`-p tcp -m comment --comment '-j "b"' -m multiport --dports 2,1`, "-p tcp --dport 1 -m comment --comment late",
	"-m addrtype ! --src-type LOCAL --dst-type LOCAL", "-m addrtype --dst-type MULTICAST -j RETURN",
	"-m conntrack --ctstate NEW,DNAT,ESTABLISHED -j MARK --set-xmark 0x20/0x20", "-j MASQUERADE --random",
}

func backendOn(n *testbed.Node) Backend {
	b := Backend{Mode: xtables.NFT, Finder: &xtables.Finder{}, Conn: &netfilter.Conn{}}
	if n.Store == testbed.Legacy {
		b.Mode = xtables.Legacy
	}
	n.Cleanup(b.Conn.Close)
	return b
}

func TestBothReadersGiveTheSameAnswer(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("ours"), testbed.Map(8080, 80), testbed.Map(5353, 53).UDP(), testbed.Map(8081, 80).On(testbed.NodeV4))
		n.Add(n.Pod("stock"), testbed.Plugin(testbed.StockPortmap), testbed.Map(9090, 80), testbed.Map(9091, 80).UDP())
		b := backendOn(n)
		for _, family := range xtables.Families() {
			command := strings.Replace(string(n.Store), "iptables", family.Command(), 1)
			n.Sh(command + " -P FORWARD DROP; " + command + " -t nat -N EMPTY; " + command + " -t nat -N OTHER")
			for _, rule := range foreignRules {
				n.Sh(command + " -t nat -A OTHER " + rule)
			}
			for _, name := range []string{"nat", "filter", "raw"} {
				direct, err := b.Table(n.Context(), family, name)
				n.Must(err)
				listed, err := b.listTable(n.Context(), family, name)
				n.Must(err)
				expectSameTable(n, direct, listed)
			}
		}
	}, testbed.Legacy, testbed.IptablesNFT)
}

// undumpable is a table that opens, but whose chains the kernel does not give.
type undumpable struct{ netfilter.Table }

func (undumpable) Chain(context.Context, string) (*netfilter.Chain, error) { return nil, unix.ENOBUFS }

func TestChainsThatCannotBeDumpedAreListedAndRemovedByTheProgram(t *testing.T) {
	testbed.On(t, testbed.IptablesNFT, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80))
		rules, err := backendOn(n).readOrList(n.Context(), undumpable{}, xtables.IPv4, hostport.Query{All: true})
		n.Must(err)
		testbed.Equal(n, "forwards", len(hostport.DNATRulesOf(rules.Installed())), 1)

		removal, err := rules.Prepare(hostport.Change{Remove: rules.Installed()})
		n.Must(err)
		n.Must(removal.Commit(n.Context()))
		n.Client.Expect(testbed.TCP(8080), testbed.Nobody)
	})
}

func expectSameTable(n *testbed.Node, direct, listed netfilter.Table) {
	type answer struct {
		has, hasRules, drops bool
		netfilter.Chain
	}
	ask := func(table netfilter.Table, name string) (a answer) {
		chain, err := table.Chain(n.Context(), name)
		n.Must(err)
		a.has, _ = table.Has(name)
		a.hasRules, _ = table.HasRules()
		a.drops, _ = table.DropsByDefault(name)
		if chain != nil {
			a.References = chain.References
			for _, rule := range chain.Rules {
				rule.Handle = 0
				a.Rules = append(a.Rules, rule)
			}
		}
		return a
	}
	names, err := direct.Names(n.Context())
	n.Must(err)
	// iptables-nft also lists the built-in chains that it has not made yet.
	others, _ := listed.Names(n.Context())
	others = slices.DeleteFunc(others, func(name string) bool { return !strings.HasPrefix(name, "CNI-") })
	for _, name := range slices.Concat(names, others, []string{"ABSENT"}) {
		if want, got := ask(direct, name), ask(listed, name); !reflect.DeepEqual(got, want) {
			n.Errorf("chain %s\nlisted %v\ndirect %v", name, got, want)
		}
	}
}
