package nftables

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func attachment(mappings ...hostport.Mapping) hostport.Attachment {
	return hostport.Attachment{
		ID:        hostport.ID{Network: "pods", Container: "web", Interface: "eth0"},
		Addresses: []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00:88::2/64")},
		Mappings:  mappings, Options: hostport.Options{SNAT: true, MarkBit: 13},
	}
}

func tcpPorts(first, count, step int) (mappings []hostport.Mapping) {
	for i := range count {
		mappings = append(mappings, hostport.Mapping{Protocol: hostport.TCP, HostPort: uint16(first + i*step), ContainerPort: 80})
	}
	return mappings
}

func TestRulesDoNotGrowWithARangeOfPorts(t *testing.T) {
	for _, c := range []struct{ count, step, rules int }{
		{1, 1, 1}, {maxOwnRules, 1, maxOwnRules}, {maxOwnRules + 1, 1, 1}, {65535, 1, 1}, {portsPerSet, 2, 2}, {portsPerSet + 1, 2, 3},
	} {
		ports, masquerading := podRules(attachment(tcpPorts(1, c.count, c.step)...).Desired()[0], clause{})
		if len(ports) != c.rules || len(masquerading) != 2 {
			t.Errorf("%+v: got %d and %d rules", c, len(ports), len(masquerading))
		}
	}
}

func TestNoPacketIsAsLongAsATag(t *testing.T) {
	for _, name := range []string{"", "pods", "eth0", "eth1", strings.Repeat("n", 1000)} {
		if tag(name)&netfilter.TagBit == 0 {
			t.Errorf("%q has tag %d", name, tag(name))
		}
	}
}

// The text is what the log shows, and what runs when there are conditions.
func TestTransactionsTextDoesWhatItsMessagesDo(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		backend := Backend{Conn: &netfilter.Conn{}}
		a := attachment(append(tcpPorts(100, maxOwnRules, 2),
			hostport.Mapping{Protocol: hostport.UDP, HostPort: 53, ContainerPort: 53}, hostport.Mapping{Protocol: hostport.UDP, HostPort: 54, ContainerPort: 53},
			hostport.Mapping{Protocol: hostport.SCTP, HostPort: 90, ContainerPort: 90, HostIP: netip.MustParseAddr("127.0.0.1")},
			hostport.Mapping{Protocol: hostport.TCP, HostPort: 91, ContainerPort: 91, HostIP: netip.MustParseAddr("2001:db8::1")})...)
		var script string
		for _, desired := range a.Desired() {
			rules, err := backend.Read(n.Context(), desired.Family, hostport.Query{})
			n.Must(err)
			transaction, err := rules.Prepare(hostport.Change{Insert: []hostport.Insertion{{DesiredRules: desired}}})
			n.Must(err)
			n.Must(transaction.Commit(n.Context()))
			script += transaction.String()
		}
		overNetlink := n.Rules(testbed.Nftables)

		n.ReloadFirewall()
		n.WriteFile("/run/script", script, 0o644)
		n.Sh("nft -f /run/script")
		testbed.Equal(n, "rules", n.Rules(testbed.Nftables), overNetlink)
		n.Contains(overNetlink, "53 : 53, 54 : 53", "[fd00:88::2]:91")
	})
}
