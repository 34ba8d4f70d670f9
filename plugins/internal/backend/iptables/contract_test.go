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

func (s store) plan(container string, ports ...uint16) hostport.Plan {
	a := hostport.Attachment{ID: hostport.ID{Network: "pods", Container: container, Interface: "eth0"}, Options: hostport.Options{SNAT: true, MarkBit: 13}}
	a.Addresses = []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00:88::2/64")}
	for _, port := range ports {
		for _, protocol := range hostport.Protocols {
			a.Mappings = append(a.Mappings, hostport.Mapping{Protocol: protocol, HostPort: port, ContainerPort: port + 1000})
		}
	}
	return a.Plans()[slices.Index(xtables.Families(), s.family)]
}

func (s store) read(query hostport.Query) hostport.Ruleset {
	s.Helper()
	rules, err := s.Read(s.Context(), s.family, query)
	s.Must(err)
	return rules
}

func (s store) draft(plan hostport.Plan) hostport.Transaction {
	s.Helper()
	rules := s.read(hostport.Query{ID: plan.ID})
	transaction, err := rules.Prepare(hostport.Change{Remove: rules.Entries(), Insert: []hostport.Insertion{{Plan: plan}}})
	s.Must(err)
	return transaction
}

func (s store) put(plans ...hostport.Plan) {
	s.Helper()
	for _, plan := range plans {
		s.Must(s.draft(plan).Commit(s.Context()))
	}
}

func (s store) expectOwners(query hostport.Query, want string) {
	s.Helper()
	var names []string
	for _, entry := range s.read(query).Entries() {
		names = append(names, string(entry.Owner.Container))
	}
	testbed.Equal(s.Node, s.family.String()+" owners", strings.Join(names, " "), want)
}

func TestReadingAndDraftingChangeNothing(t *testing.T) {
	eachStore(t, func(s store) {
		const tables = "cat /proc/net/ip{,6}_tables_names; nft list ruleset"
		plan, before := s.plan("web", 80), s.Sh(tables)

		s.expectOwners(everything, "")
		s.Contains(s.draft(plan).String(), "web", plan.Address.Addr().String())
		testbed.Equal(s.Node, "tables", s.Sh(tables), before)
	})
}

func TestPutIsReadBackWithNoProgramAndNoLock(t *testing.T) {
	eachStore(t, func(s store) {
		plan := s.plan("web", 80, 81, 443)
		lacks, err := s.read(everything).MissingShared(plan)
		testbed.Equal(s.Node, "shared rules are lacking at first", len(lacks) > 0 && err == nil, true)
		s.put(plan)

		defer s.HoldLock()()
		s.Sh("mount -t tmpfs none /usr/sbin")
		defer s.Sh("umount /usr/sbin")
		s.expectOwners(everything, "web")
		rules := s.read(everything)
		entry := rules.Entries()[0]
		if !entry.Owner.MayBe(plan.ID) || entry.IsStock() || entry.Conditional || entry.Family != s.family || entry.Store != s.Backend.Store() ||
			!reflect.DeepEqual(hostport.Runs(entry.Forwards), hostport.Runs(plan.Forwards)) {
			s.Errorf("wrote %+v\nread %+v", plan, entry)
		}
		lacks, err = rules.MissingShared(plan)
		testbed.Equal(s.Node, "nothing is lacking now", len(lacks) == 0 && err == nil, true)
	})
}

func TestOneChangePutsEachPlanInItsPlace(t *testing.T) {
	eachStore(t, func(s store) {
		s.put(s.plan("older", 80), s.plan("moved", 80), s.plan("gone", 80), s.plan("newer", 80))
		rules := s.read(everything)
		newer, older := &rules.Entries()[0], &rules.Entries()[3]
		transaction, err := rules.Prepare(hostport.Change{Remove: rules.Entries()[1:3], Insert: []hostport.Insertion{
			{Plan: s.plan("y", 80), Last: true}, {Plan: s.plan("c", 80), Behind: newer}, {Plan: s.plan("a", 80)},
			{Plan: s.plan("moved", 80), Behind: older}, {Plan: s.plan("d", 80), Behind: newer}, {Plan: s.plan("b", 80)},
			{Plan: s.plan("z", 80), Last: true},
		}})
		s.Must(err)
		s.Must(transaction.Commit(s.Context()))
		s.expectOwners(everything, "a b newer c d older moved y z")

		s.put(s.plan("older", 81))
		s.expectOwners(everything, "older a b newer c d moved y z")
	})
}

func TestQuerySelectsByAttachmentOrByPort(t *testing.T) {
	eachStore(t, func(s store) {
		web := s.plan("web", 80, 81)
		s.put(web, s.plan("dns", 53))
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
		web := s.plan("web", 80)
		s.put(web)
		rules := s.read(hostport.Query{ID: web.ID})
		removal, err := rules.Prepare(hostport.Change{Remove: rules.Entries()})
		s.Must(err)

		s.put(s.plan("dns", 53))
		s.Must(removal.Commit(s.Context()))
		s.expectOwners(everything, "dns")
		testbed.Equal(s.Node, "a second commit fails", removal.Commit(s.Context()) != nil, true)
		s.expectOwners(everything, "dns")
	})
}

func TestPutThatLosesTheRaceForSharedChainsLeavesNothing(t *testing.T) {
	eachStore(t, func(s store) {
		loser := s.draft(s.plan("loser", 80))
		s.put(s.plan("winner", 81))
		before := s.Rules()

		testbed.Equal(s.Node, "the commit fails", loser.Commit(s.Context()) != nil, true)
		testbed.Equal(s.Node, "rules", s.Rules(), before)
	})
}
