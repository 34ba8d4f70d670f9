package iptables_test

import (
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// store is a hostport.Backend on a node, in one family. The contract's tests are
// in this package because it is the one that imports both back ends.
type store struct {
	*testbed.Node
	hostport.Backend
	family xtables.Family
}

func eachStore(t *testing.T, story func(store)) {
	testbed.Each(t, func(n *testbed.Node) {
		conn := &netfilter.Conn{}
		defer conn.Close()
		backend := map[testbed.Store]hostport.Backend{
			testbed.Legacy:      iptables.Backend{Mode: xtables.Legacy, Finder: &xtables.Finder{}, Conn: conn},
			testbed.IptablesNFT: iptables.Backend{Mode: xtables.NFT, Finder: &xtables.Finder{}, Conn: conn},
			testbed.Nftables:    nftables.Backend{Conn: conn},
		}[n.Store]
		testbed.Equal(n, "store", string(backend.Store()), string(n.Store))
		for _, family := range xtables.Families() {
			n.ReloadFirewall()
			story(store{n, backend, family})
		}
	})
}

var everything = hostport.Query{All: true}

func (s store) desired(container string, ports ...uint16) hostport.DesiredRules {
	a := hostport.Attachment{ID: hostport.ID{Network: "pods", Container: container, Interface: "eth0"}, Options: hostport.Options{SNAT: true, MarkBit: 13}}
	a.Addresses = []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00:88::2/64")}
	for _, port := range ports {
		for _, protocol := range hostport.Protocols {
			a.Mappings = append(a.Mappings, hostport.Mapping{Protocol: protocol, HostPort: port, ContainerPort: port + 1000})
		}
	}
	return a.Desired()[slices.Index(xtables.Families(), s.family)]
}

func (s store) read(query hostport.Query) hostport.Ruleset {
	s.Helper()
	rules, err := s.Read(s.Context(), s.family, query)
	s.Must(err)
	return rules
}

func (s store) draft(desired hostport.DesiredRules) hostport.Transaction {
	s.Helper()
	rules := s.read(hostport.Query{ID: desired.ID})
	transaction, err := rules.Prepare(hostport.Change{Remove: rules.Installed(), Insert: []hostport.Insertion{{DesiredRules: desired}}})
	s.Must(err)
	return transaction
}

func (s store) put(allDesired ...hostport.DesiredRules) {
	s.Helper()
	for _, desired := range allDesired {
		s.Must(s.draft(desired).Commit(s.Context()))
	}
}

func (s store) expectOwners(query hostport.Query, want string) {
	s.Helper()
	var names []string
	for _, installed := range s.read(query).Installed() {
		names = append(names, string(installed.Owner.Container))
	}
	testbed.Equal(s.Node, s.family.String()+" owners", strings.Join(names, " "), want)
}

func TestReadingAndDraftingChangeNothing(t *testing.T) {
	eachStore(t, func(s store) {
		const tables = "cat /proc/net/ip{,6}_tables_names; nft list ruleset"
		desired, before := s.desired("web", 80), s.Sh(tables)

		s.expectOwners(everything, "")
		s.Contains(s.draft(desired).String(), "web", desired.Address.Addr().String())
		testbed.Equal(s.Node, "tables", s.Sh(tables), before)
	})
}

func TestPutIsReadBackWithNoProgramAndNoLock(t *testing.T) {
	eachStore(t, func(s store) {
		desired := s.desired("web", 80, 81, 443)
		lacks, err := s.read(everything).MissingShared(desired)
		testbed.Equal(s.Node, "shared rules are lacking at first", len(lacks) > 0 && err == nil, true)
		s.put(desired)

		defer s.HoldLock()()
		s.Sh("mount -t tmpfs none /usr/sbin")
		defer s.Sh("umount /usr/sbin")
		s.expectOwners(everything, "web")
		rules := s.read(everything)
		installed := rules.Installed()[0]
		if !installed.Owner.MayBe(desired.ID) || installed.IsStock() || installed.Conditional || installed.Family != s.family || installed.Store != s.Backend.Store() ||
			!reflect.DeepEqual(hostport.Runs(installed.DNATRules), hostport.Runs(desired.DNATRules)) {
			s.Errorf("wrote %+v\nread %+v", desired, installed)
		}
		lacks, err = rules.MissingShared(desired)
		testbed.Equal(s.Node, "nothing is lacking now", len(lacks) == 0 && err == nil, true)
	})
}

func TestOneChangePutsEachPlanInItsPlace(t *testing.T) {
	eachStore(t, func(s store) {
		s.put(s.desired("older", 80), s.desired("moved", 80), s.desired("gone", 80), s.desired("newer", 80))
		rules := s.read(everything)
		newer, older := &rules.Installed()[0], &rules.Installed()[3]
		transaction, err := rules.Prepare(hostport.Change{Remove: rules.Installed()[1:3], Insert: []hostport.Insertion{
			{DesiredRules: s.desired("y", 80), Last: true}, {DesiredRules: s.desired("c", 80), Behind: newer}, {DesiredRules: s.desired("a", 80)},
			{DesiredRules: s.desired("moved", 80), Behind: older}, {DesiredRules: s.desired("d", 80), Behind: newer}, {DesiredRules: s.desired("b", 80)},
			{DesiredRules: s.desired("z", 80), Last: true},
		}})
		s.Must(err)
		s.Must(transaction.Commit(s.Context()))
		s.expectOwners(everything, "a b newer c d older moved y z")

		s.put(s.desired("older", 81))
		s.expectOwners(everything, "older a b newer c d moved y z")
	})
}

func TestQuerySelectsByAttachmentOrByPort(t *testing.T) {
	eachStore(t, func(s store) {
		web := s.desired("web", 80, 81)
		s.put(web, s.desired("dns", 53))
		var ports hostport.PortSet
		ports.Add(hostport.Port{Protocol: hostport.UDP, Number: 53})

		s.expectOwners(hostport.Query{}, "")
		s.expectOwners(hostport.Query{ID: web.ID}, "web")
		s.expectOwners(hostport.Query{ID: hostport.ID{Network: "other", Container: "web"}}, "")
		s.expectOwners(hostport.Query{Ports: &ports}, "dns")
		s.expectOwners(hostport.Query{ID: web.ID, Ports: &ports}, "dns web")
	})
}

func TestRemovalSparesOthersEvenWhenItsMomentHasPassed(t *testing.T) {
	eachStore(t, func(s store) {
		web := s.desired("web", 80)
		s.put(web)
		rules := s.read(hostport.Query{ID: web.ID})
		removal, err := rules.Prepare(hostport.Change{Remove: rules.Installed()})
		s.Must(err)

		s.put(s.desired("dns", 53))
		s.Must(removal.Commit(s.Context()))
		s.expectOwners(everything, "dns")
		testbed.Equal(s.Node, "a second commit fails", removal.Commit(s.Context()) != nil, true)
		s.expectOwners(everything, "dns")
	})
}

func TestPutThatLosesTheRaceForSharedChainsLeavesNothing(t *testing.T) {
	eachStore(t, func(s store) {
		loser := s.draft(s.desired("loser", 80))
		s.put(s.desired("winner", 81))
		before := s.Rules()

		testbed.Equal(s.Node, "the commit fails", loser.Commit(s.Context()) != nil, true)
		testbed.Equal(s.Node, "rules", s.Rules(), before)
	})
}
