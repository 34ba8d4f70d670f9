package soak

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// answers are what may become of a probe to a host port. With no fault in force there is one target.
type answers struct {
	targets []netip.AddrPort
	silence bool
}

func (a *answers) allow(target netip.AddrPort) {
	if !slices.Contains(a.targets, target) {
		a.targets = append(a.targets, target)
	}
}

func (a *answers) areOnly(winner *attachment) bool {
	return !a.silence && len(a.targets) == 1 && winner.Has(a.targets[0].Addr())
}

// answersTo allows each rule for the probe that no sure claim outranks, and the node itself if there is no sure claim.
func (m *model) answersTo(probe wire.Probe) *answers {
	allowed := &answers{}
	sure := m.those(func(a *attachment) bool { return a.surelyMaps(probe) })
	if len(sure) == 0 {
		allowed.allow(probe.To)
	}
	for _, a := range m.those((*attachment).runs) {
		outranksIt := func(b *attachment) bool { return b.claim().Outranks(a.claim(), probe.To.Addr()) }
		for _, r := range a.rulesCovering(probe) {
			if !slices.ContainsFunc(sure, outranksIt) {
				allowed.allow(r.target())
				showsNothing := probe.Protocol == "tcp" && !m.hasWayBack(a.name, probe)
				allowed.silence = allowed.silence || showsNothing || a.mayBeFenced()
			}
		}
	}
	for r, stale := range m.stale {
		// Only an ADD of ours goes ahead of rules whose age the node cannot know.
		isNewer := func(a *attachment) bool { return a.age.Earliest > stale.age && (a.added > 0 || stale.fenced) }
		if r.covers(probe) && !slices.ContainsFunc(sure, isNewer) {
			allowed.silence = true
			if m.mayDeliver(r, stale) {
				allowed.allow(r.target())
			}
		}
	}
	return allowed
}

// mayBeFenced is true after a killed call, and after stock's ADD, which lifts no fence from the address.
func (a *attachment) mayBeFenced() bool { return !a.isLive() || a.unranked && a.added == 0 }

func (a *attachment) rulesCovering(probe wire.Probe) []rule {
	var ports []testbed.Port
	for _, version := range a.versions {
		if i := slices.IndexFunc(version, func(p testbed.Port) bool { return sim.Covers(p, probe) }); i >= 0 {
			ports = append(ports, version[i])
		}
	}
	if ports == nil {
		return nil
	}
	return slices.DeleteFunc(a.rulesFor(ports), func(r rule) bool { return !r.covers(probe) })
}

// surelyMaps reports whether the attachment must have a rule for the probe, in its right place.
func (a *attachment) surelyMaps(probe wire.Probe) bool {
	return a.runs() && !a.flushed && !a.unranked && len(a.rulesCovering(probe)) == len(a.versions)
}

// mayDeliver reports whether a stale rule may still reach whoever has its address. The ADD of that
// pod must prevent it, but one with no ports does not read the kernel, and goes by the files alone.
func (m *model) mayDeliver(r rule, stale *staleRule) bool {
	heir := m.resident(r.to)
	if heir == nil || stale.fenced {
		return false
	}
	return heir.added <= stale.since || heir.Ports == nil && !stale.onFile
}

// hasWayBack reports whether a container has a route to the probe's sender.
func (m *model) hasWayBack(container string, probe wire.Probe) bool {
	return probe.To.Addr().IsLoopback() || slices.ContainsFunc(m.ofContainer(container), func(a *attachment) bool {
		return a.plugged && a.Link.Reach(probe.To.Addr()) == wire.DefaultRoute
	})
}

// holdsItsPorts reports whether CHECK has no reason to fail.
func (m *model) holdsItsPorts(a *attachment) bool {
	for r := range m.stale {
		if a.owns(r) || slices.ContainsFunc(a.rulesFor(a.Ports), r.contests) {
			return false
		}
	}
	for _, r := range a.rulesFor(a.Ports) {
		// Another pod may have the port on just one of the node's addresses.
		narrowed := r
		narrowed.port.HostIP = cmp.Or(r.port.HostIP, testbed.NodeSecondV4)
		for _, each := range []rule{r, narrowed} {
			if !m.answersTo(packetsFor(each)[0].Probe).areOnly(a) {
				return false
			}
		}
	}
	return true
}
