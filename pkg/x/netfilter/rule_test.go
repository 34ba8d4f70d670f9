package netfilter

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

var cidr = netip.MustParsePrefix

// iptablesRules are by the command that writes them.
var iptablesRules = map[string]map[string]Rule{
	"iptables": {
		"-s 10.88.0.0/16 -d 192.0.2.1 -j ACCEPT":                          {Match: Match{Source: cidr("10.88.0.0/16"), Dest: cidr("192.0.2.1/32")}, Target: Accept},
		"-s 127.0.0.1 -d 192.0.2.1 -j RETURN":                             {Match: Match{Source: cidr("127.0.0.1/32"), Dest: cidr("192.0.2.1/32")}, Target: Return},
		"-d 10.128.0.0/9 -j OTHER":                                        {Match: Match{Dest: cidr("10.128.0.0/9")}, Target: "OTHER"},
		"-i br0 -o veth+":                                                 {Match: Match{In: "br0", Out: "veth+"}},
		"-p udp --dport 53 -j DNAT --to 10.88.0.2:5353":                   {Match: Match{Protocol: 17, FirstPort: 53, LastPort: 53}, Target: DNAT, To: netip.MustParseAddrPort("10.88.0.2:5353")},
		"-p tcp --dport 80:90":                                            {Match: Match{Protocol: 6, FirstPort: 80, LastPort: 90}},
		"-p sctp --dport 90":                                              {Match: Match{Protocol: 132, FirstPort: 90, LastPort: 90}},
		"-p tcp -m comment --comment 'a \"b\"' -m multiport --dports 2,1": {Match: Match{Protocol: 6, Multiport: [MaxMultiport]uint16{2, 1}}, Comment: `a "b"`},
		"-m addrtype ! --src-type LOCAL --dst-type LOCAL":                 {Match: Match{SourceType: NotLocal, DestType: Local}},
		"-m mark --mark 0x20/0x20 -j MASQUERADE":                          {Match: Match{MarkBits: 0x20}, Target: Masquerade},
		"-m conntrack --ctstate NEW,DNAT -j MARK --set-xmark 0x20/0x20":   {Match: Match{States: StateNew | StateDNAT}, Target: Mark, SetBits: 0x20},
		"! -s 10.0.0.0/8":                                                 {Match: Match{More: true}},
		"! -i br0":                                                        {Match: Match{More: true}},
		"-m mark --mark 1":                                                {Match: Match{More: true}},
		"-m limit":                                                        {Match: Match{More: true}},
		"-g OTHER":                                                        {Match: Match{More: true}, Target: "OTHER"},
		"-p tcp -m multiport --dports 1:9":                                {Match: Match{Protocol: 6, More: true}},
		"-p tcp ! --dport 22":                                             {Match: Match{Protocol: 6, More: true}},
	},
	"ip6tables": {
		"-s fd00::/64 -d ::1 -j RETURN":               {Match: Match{Source: cidr("fd00::/64"), Dest: cidr("::1/128")}, Target: Return},
		"-p tcp --dport 80 -j DNAT --to [fd00::2]:81": {Match: Match{Protocol: 6, FirstPort: 80, LastPort: 80}, Target: DNAT, To: netip.MustParseAddrPort("[fd00::2]:81")},
	},
}

func TestBothModesOfIptablesAreReadAlike(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		for command, family := range map[string]Family{"iptables": IPv4, "ip6tables": IPv6} {
			nat := strings.Replace(string(n.Store), "iptables", command, 1) + " -t nat "
			n.Sh(nat + "-N OURS; " + nat + "-N OTHER; " + nat + "-N EMPTY; " + nat + "-A OTHER -j EMPTY")
			var want []Rule
			for text, rule := range iptablesRules[command] {
				n.Sh(nat + "-A OURS " + text)
				want = append(want, rule)
			}
			table, err := Legacy(n.Context(), family, "nat")
			n.Must(err)
			if n.Store == testbed.IptablesNFT {
				table = NFT{Conn: &Conn{}, Family: family, Name: "nat"}
			}

			expectChain(n, table, "OURS", &Chain{Rules: want})
			expectChain(n, table, "EMPTY", &Chain{References: 1})
			expectChain(n, table, "ABSENT", nil)
			names, err := table.Names(n.Context())
			testbed.Equal(n, "Names has the chain", slices.Contains(names, "EMPTY") && err == nil, true)
		}
	}, testbed.Legacy, testbed.IptablesNFT)
}

func expectChain(n *testbed.Node, table Table, name string, want *Chain) {
	n.Helper()
	got, err := table.Chain(n.Context(), name)
	n.Must(err)
	if got == nil || want == nil {
		testbed.Equal(n, name, got, want)
		return
	}
	if len(got.Rules) != len(want.Rules) || got.References != want.References {
		n.Fatalf("%s: got %+v, want %+v", name, got, want)
	}
	for i, rule := range got.Rules {
		if rule.Handle = 0; !reflect.DeepEqual(rule, want.Rules[i]) {
			n.Errorf("got  %+v %+v\nwant %+v %+v", rule, rule.Native, want.Rules[i], want.Rules[i].Native)
		}
	}
}

var nativeRules = map[string]Rule{
	`iifname "br0" ip daddr 127.0.0.0/8 drop comment "c"`: {Match: Match{In: "br0", Dest: cidr("127.0.0.0/8")}, Target: Drop, Comment: "c"},
	"fib daddr type local counter jump other":             {Match: Match{DestType: Local}, Target: "other"},
	"tcp dport 80 dnat to 10.88.0.2:81":                   {Match: Match{Protocol: 6, FirstPort: 80, LastPort: 80}, Target: DNAT, To: netip.MustParseAddrPort("10.88.0.2:81")},
	"udp dport 80-90 meta mark set meta mark | 0x20":      {Match: Match{Protocol: 17, FirstPort: 80, LastPort: 90}, Target: Mark, SetBits: 0x20},
	"meta mark & 0x20 == 0x20 masquerade":                 {Match: Match{MarkBits: 0x20}, Target: Masquerade},
	"tcp dport @open":                                     {Match: Match{Protocol: 6}, Native: &Native{PortSet: "open"}},
	"ct state new":                                        {Match: Match{States: StateNew}},
	"ct status dnat reject":                               {Match: Match{States: StateDNAT}, Target: Reject},
	"ct mark 1 notrack":                                   {Match: Match{More: true}, Target: NoTrack},
	"ip saddr 10.0.0.1 meta length != 4000000000 ip daddr 10.0.0.2": {
		Match: Match{Dest: cidr("10.0.0.2/32")}, Native: &Native{Tags: []uint32{4000000000}, Conditional: true},
	},
}

func TestNativeRulesAreRead(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("nft 'add table ip t; add chain ip t ours; add chain ip t other; add set ip t open { type inet_service; elements = { 443 }; }'")
		var want []Rule
		for text, rule := range nativeRules {
			n.Sh(fmt.Sprintf("nft 'add rule ip t ours %s'", text))
			want = append(want, rule)
		}
		table := NFT{Conn: &Conn{}, Family: IPv4, Name: "t"}

		expectChain(n, table, "ours", &Chain{Rules: want})
		ports, err := table.Ports(n.Context(), "open")
		testbed.Equal(n, "ports", fmt.Sprint(ports, err), "[{443 0}] <nil>")
	})
}
