package iptables_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func (s store) apply(rules hostport.Ruleset, change hostport.Change) hostport.Transaction {
	s.Helper()
	transaction, err := rules.Prepare(change)
	s.Must(err)
	return transaction
}

// A reload gives one pod's handles to another.
func TestRemovalSparesOthersAfterAReload(t *testing.T) {
	eachStore(t, func(s store) {
		web, dns := s.desired("web", 80), s.desired("dns", 53)
		s.put(web, dns)
		rules := s.read(hostport.Query{ID: web.ID})
		removal := s.apply(rules, hostport.Change{Remove: rules.Installed()})
		s.ReloadFirewall()
		s.put(dns, web)

		if err := removal.Commit(s.Context()); s.Node.Store == testbed.Legacy {
			s.Must(err) // it goes by text
			s.expectOwners(everything, "dns")
		} else {
			testbed.Equal(s.Node, "the race is lost", errors.Is(err, netfilter.ErrChanged), true)
			s.expectOwners(everything, "web dns")
		}
	})
}

func TestInsertionsKeepTheirPlacesAndTheirOrder(t *testing.T) {
	eachStore(t, func(s store) {
		s.put(s.desired("z", 1), s.desired("gone", 2), s.desired("m", 3), s.desired("moved", 4))
		rules := s.read(everything)
		moved, m, gone, z := rules.Installed()[0], rules.Installed()[1], rules.Installed()[2], rules.Installed()[3]
		change := hostport.Change{Remove: []hostport.InstalledRules{moved, gone}, Insert: []hostport.Insertion{
			{DesiredRules: s.desired("last", 5), Last: true}, {DesiredRules: s.desired("a", 6)}, {DesiredRules: s.desired("n", 7), Behind: &m},
			{DesiredRules: s.desired("b", 8)}, {DesiredRules: s.desired("moved", 4), Behind: &m}, {DesiredRules: s.desired("zz", 9), Behind: &z},
		}}
		s.Must(s.apply(rules, change).Commit(s.Context()))
		s.expectOwners(everything, "a b m n moved z zz last")
	})
}

func TestManyPodsGoInOneTransaction(t *testing.T) {
	eachStore(t, func(s store) {
		var change hostport.Change
		var names []string
		for i := range 60 {
			names = append(names, fmt.Sprint("pod", i))
			change.Insert = append(change.Insert, hostport.Insertion{DesiredRules: s.desired(names[i], uint16(1+i))})
		}
		s.Must(s.apply(s.read(everything), change).Commit(s.Context()))
		s.expectOwners(everything, strings.Join(names, " "))

		rules := s.read(everything)
		removal := s.apply(rules, hostport.Change{Remove: rules.Installed()})
		s.Must(removal.Commit(s.Context()))
		// Each of its hundreds of requests now fails, and the next read must meet none of those answers.
		testbed.Equal(s.Node, "a second commit fails", removal.Commit(s.Context()) != nil, true)
		s.put(s.desired("web", 80))
		s.expectOwners(everything, "web")
	})
}

func TestValidationPassesAndChangesNothing(t *testing.T) {
	eachStore(t, func(s store) {
		const tables = "cat /proc/net/ip{,6}_tables_names; nft list ruleset"
		before := s.Sh(tables)
		s.Must(s.Backend.(validator).Validate(s.Context(), s.family, hostport.Options{SNAT: true}))
		testbed.Equal(s.Node, "tables", s.Sh(tables), before)
	})
}

type validator interface {
	Validate(ctx context.Context, family xtables.Family, options hostport.Options) error
}

func TestUnrecordedIsReadBackBesideTheOwner(t *testing.T) {
	eachStore(t, func(s store) {
		desired := s.desired("web", 80)
		for _, desired.Unrecorded = range []bool{true, false} {
			s.put(desired)
			allInstalled := s.read(everything).Installed()
			if e := allInstalled[0]; len(allInstalled) != 1 || e.Unrecorded != desired.Unrecorded || e.IsStock() || e.Conditional || !e.Owner.MayBe(desired.ID) {
				s.Errorf("wrote %v, read %+v", desired.Unrecorded, allInstalled)
			}
		}
	})
}

func TestReadUpToAnAttachmentHasItWholeAndAllAheadOfIt(t *testing.T) {
	eachStore(t, func(s store) {
		var change hostport.Change
		for i := range 60 {
			change.Insert = append(change.Insert, hostport.Insertion{DesiredRules: s.desired(fmt.Sprint("pod", i), uint16(1+i))})
		}
		s.Must(s.apply(s.read(everything), change).Commit(s.Context()))
		var ports hostport.PortSet
		ports.Add(hostport.Port{Protocol: hostport.TCP, Number: 1})
		for _, insertion := range change.Insert[1:] {
			query := hostport.Query{ID: insertion.ID, Ports: &ports}
			want := s.read(query).Installed()
			query.UpToID = true
			if got := s.read(query).Installed(); len(want) != 2 || !reflect.DeepEqual(got, want) {
				s.Fatalf("got %+v\nwant %+v", got, want)
			}
		}
	})
}

// A number that another pod's ADD has shifted puts jumps in between another entry's.
func TestEntryInsideAnothersJumpsComesAheadOfIt(t *testing.T) {
	eachStore(t, func(s store) {
		s.put(s.desired("holder", 80))
		rules := s.read(everything)
		behind := s.apply(rules, hostport.Change{Insert: []hostport.Insertion{{DesiredRules: s.desired("standby", 80), Behind: &rules.Installed()[0]}}})
		other := s.desired("other", 81)
		other.Mappings = other.Mappings[:1]
		s.put(other)
		s.Must(behind.Commit(s.Context()))
		if s.Node.Store == testbed.Nftables {
			s.expectOwners(everything, "other holder standby") // it places rules by handle
		} else {
			s.expectOwners(everything, "other standby holder")
		}
	})
}
