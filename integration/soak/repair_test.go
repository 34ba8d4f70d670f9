package soak

import (
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// repair must leave nothing to do, if nothing hinders it.
func (s *soak) repair() *call {
	c := &call{kind: repairKind, after: s.verifyRepaired}
	c.start = func(...string) *sim.Call { return s.host.StartCommand("repair", "--conf-dir", confDir(s.broken)) }
	c.ended = func(reply testbed.Reply, under conditions) {
		if !under.broken && !under.hurried {
			reply.OK()
		}
		if !under.alone || under.hurried {
			return
		}
		// With no iptables it restores pods to nftables, and fences what it cannot remove.
		for r, stale := range s.stale {
			stale.fenced = stale.fenced || stale.onFile || !s.looksWanted(r)
		}
		s.mustBeGone(func(_ rule, stale *staleRule) bool { return stale.fenced && under.canRemove() })
		for _, a := range s.attachments {
			a.flushed, a.unranked = false, false
		}
	}
	return c
}

// looksWanted reports whether a pod's stale rules lead, in either family, to an interface that the runtime has
// yet to finish with. That need have neither a record nor a file in the cache, and then they look like its own.
func (m *model) looksWanted(r rule) bool {
	for other := range m.stale {
		if resident := m.resident(other.to); other.container == r.container && resident != nil && !resident.isLive() {
			return true
		}
	}
	return false
}

func (s *soak) verifyRepaired() {
	if plan := s.host.Plan("--conf-dir", confDir(s.broken)); len(plan) > 0 {
		s.Fatalf("a repair that nothing hindered has left a plan: %+v", plan)
	}
	s.verifyRulesAreExact()
	s.verifyEveryPort()
}

// sweep lifts the faults: iptables works, and the runtime sends the DELs that it owes and
// removes their interfaces. After one repair the model then has no excuse left.
func (s *soak) sweep() {
	s.count("sweep", "")
	if s.broken != "" {
		s.flipBinaries()
	}
	for _, a := range s.those(func(a *attachment) bool { return a.stage == unsure }) {
		s.run(calm, s.del(a))
	}
	gone := s.those((*attachment).hasEnded)
	for _, a := range gone {
		s.leave(a)
	}
	s.run(calm, s.repair())
	if len(s.stale) > 0 {
		s.Fatal("a sweep has left stale rules")
	}
	s.verifyFiles()

	for _, a := range gone {
		s.host.Uncache(a.Attachment)
	}
	s.attachments = s.those((*attachment).isLive)
}

// verifyFiles follows a sweep: nothing is pending, and only live pods have records.
func (s *soak) verifyFiles() {
	records, err := filepath.Glob(testbed.DataDir + "/records/*.json")
	s.Must(err)
	pending, err := filepath.Glob(testbed.DataDir + "/pending/*.json")
	s.Must(err)
	for _, file := range slices.Concat(records, pending) {
		if s.first(func(a *attachment) bool { return a.isLive() && a.file("records") == file }) == nil {
			s.Fatalf("%s is left after a sweep", file)
		}
	}
	for _, a := range s.attachments {
		if a.recorded && !slices.Contains(records, a.file("records")) {
			s.Fatalf("%s has lost its record", a)
		}
	}
}
