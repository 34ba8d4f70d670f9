package soak

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// verify reads the stores that an ADD may have chosen. A sweep reads all.
func (s *soak) verify() {
	s.verifyStores(slices.Compact([]testbed.Store{s.Store, testbed.Nftables})...)
	s.verifyNobodyInherits()
	for _, a := range s.those((*attachment).isLive) {
		s.verifyTraffic(a)
	}
}

func (s *soak) verifyStores(stores ...testbed.Store) {
	s.kernel = s.list(stores...)
	if len(s.kernel.Doubled) > 0 {
		s.Fatalf("shared jumps are doubled: %q", s.kernel.Doubled)
	}
	present := map[*attachment]bool{}
	for _, trace := range s.kernel.Traces {
		owners := s.mayOwn(trace)
		if len(owners) == 0 {
			s.Fatalf("the kernel has rules of no pod: %+v", trace)
		}
		for _, a := range owners {
			present[a] = present[a] || trace.Address.IsValid() || a.lingers
		}
	}
	for _, a := range s.attachments {
		switch {
		case a.isLive():
			s.verifyLive(a)
		case a.hasEnded() && present[a] && !a.lingers:
			s.Fatalf("%s is %s, but its rules are there, or are back", a, a.stage)
		case a.hasEnded():
			a.lingers, a.revenant = present[a], a.revenant && present[a]
		}
	}
}

// mayOwn returns the attachments whose rule it may be. A rule that only sets the
// mark names no address, nor does any in a family that has none of the pod's ports.
func (s *soak) mayOwn(trace testbed.ListedTrace) []*attachment {
	if a := s.owner(trace); a != nil {
		return []*attachment{a}
	} else if trace.Address.IsValid() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.ofContainer(trace.Container)), func(a *attachment) bool { return a.hasEnded() && !a.lingers })
}

// verifyLive wants each of the attachment's families whole in one store, ahead of those that it outranks.
func (s *soak) verifyLive(a *attachment) {
	type place struct {
		store   testbed.Store
		address netip.Addr
	}
	found := map[place][]testbed.Port{}
	for _, f := range s.kernel.Forwards {
		if s.owner(f.Of) == a {
			at := place{f.Of.Store, f.Of.Address}
			if mayRepeat := a.doubled && at.store == testbed.IptablesNFT; !mayRepeat || !slices.Contains(found[at], f.Port) {
				found[at] = append(found[at], f.Port)
			}
		}
	}
	for address, ports := range a.wanted() {
		fault := "are not whole in any store"
		for _, store := range testbed.Stores {
			if at := (place{store, address}); fault != "" && samePorts(found[at], ports) {
				delete(found, at)
				fault = s.shadowOf(a, store, address)
			}
		}
		if fault != "" && !a.flushed {
			s.Fatalf("%s is live, but its rules for %s %s\nwant%s\nhave %v", a, address, fault, brief(ports), found)
		}
	}
	if len(found) > 0 && !a.strays {
		s.Fatalf("%s has rules that it did not ask for: %v", a, found)
	}
}

func samePorts(have, want []testbed.Port) bool {
	return len(have) == len(want) && !slices.ContainsFunc(want, func(p testbed.Port) bool { return !slices.Contains(have, p) })
}

// shadowOf names a pod with less right to it whose rule takes the attachment's traffic, if there is one.
// Stock puts its rules last, and promises no order.
func (s *soak) shadowOf(a *attachment, store testbed.Store, address netip.Addr) string {
	var ahead []testbed.ListedForward
	for _, f := range s.kernel.Forwards {
		switch owner := s.owner(f.Of); {
		case a.unranked || a.byStock || f.Of.Store != store || f.Of.Address.Is4() != address.Is4():
		case a.outranks(owner, address) && !slices.Contains(a.stuckBehind, owner.id):
			ahead = append(ahead, f)
		case owner == a:
			if i := slices.IndexFunc(ahead, func(other testbed.ListedForward) bool { return contest(f.Port, other.Port) }); i >= 0 {
				return fmt.Sprintf("are behind those of %s on port %d", s.owner(ahead[i].Of), f.Host)
			}
		case a.moved && owner.container != a.container && owner.contests(a):
			// It went behind this newer pod, and so behind any older one that stands ahead of that.
			for _, other := range ahead {
				if other.Of.Container != a.id {
					a.stuckBehind = append(a.stuckBehind, other.Of.Container)
				}
			}
			ahead = slices.DeleteFunc(ahead, func(other testbed.ListedForward) bool { return other.Of.Container != a.id })
		}
	}
	return ""
}

// verifyTakeOver follows an ADD that nothing hindered. No pod that is known to be
// gone may keep its ports in another store, and UDP flows must turn to it.
func (s *soak) verifyTakeOver(a *attachment) {
	s.verifyStores(slices.Compact([]testbed.Store{s.Store, testbed.Nftables})...)
	for _, port := range a.ports {
		rivals := slices.DeleteFunc(slices.Clone(s.kernel.Forwards), func(f testbed.ListedForward) bool {
			return f.Of.Store == s.Store || !f.Of.Address.Is4() || !contest(f.Port, port)
		})
		for _, f := range rivals {
			if owner := s.owner(f.Of); owner.provablyGone() {
				s.Fatalf("%s is %s, but keeps port %d of %s in %s", owner, owner.stage, f.Host, a, f.Of.Store)
			}
		}
		if probe := probeOf(port, testbed.NodeV4); port.Protocol == "udp" && len(rivals) == 0 && a.rank == a.turn {
			probe.SourcePort = 5000 // one flow through the whole run
			s.expectAnswer(sim.TheLAN, probe)
		}
	}
}

// verifyFiles follows a sweep: nothing is pending, and only live pods have records.
func (s *soak) verifyFiles() {
	files, err := filepath.Glob(testbed.DataDir + "/*/*.json")
	s.Must(err)
	for _, file := range files {
		if !slices.ContainsFunc(s.attachments, func(a *attachment) bool { return a.isLive() && a.file("records") == file }) {
			s.Fatalf("%s is left after a sweep", file)
		}
	}
	for _, a := range s.attachments {
		if a.isLive() && a.recorded && !slices.Contains(files, a.file("records")) {
			s.Fatalf("%s has lost its record", a)
		}
	}
}
