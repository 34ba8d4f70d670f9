package soak

import (
	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// listing is one store's rules. Listing takes two programs, which cost more than most calls.
type listing struct {
	testbed.NATListing
	// version is the nftables generation, or for legacy, which has none, the turn.
	version int
}

// list reads those of the stores that may have changed since they were last read.
func (s *soak) list(stores ...testbed.Store) (all testbed.NATListing) {
	generation, err := s.netfilter.Generation()
	s.Must(err)
	for _, store := range stores {
		version := int(generation)
		if store == testbed.Legacy {
			version = s.turn
		}
		if last, known := s.listings[store]; !known || last.version != version {
			s.listings[store] = listing{byName(s.ListNAT(store)), version}
		}
		all.Forwards = append(all.Forwards, s.listings[store].Forwards...)
		all.Traces = append(all.Traces, s.listings[store].Traces...)
		all.Doubled = append(all.Doubled, s.listings[store].Doubled...)
	}
	return all
}

// byName puts the containers' names in place of their IDs.
func byName(l testbed.NATListing) testbed.NATListing {
	for i := range l.Forwards {
		l.Forwards[i].Of.Container = sim.ContainerOf(l.Forwards[i].Of.Container)
	}
	for i := range l.Traces {
		l.Traces[i].Container = sim.ContainerOf(l.Traces[i].Container)
	}
	return l
}
