package reconcile

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Shadow is the ports of one attachment whose traffic another's rules take.
type Shadow struct {
	Of, By *Decision
	// Rules are those that lose, and Ahead those that win.
	Rules, Ahead *Installed
	DNATRules    []hostport.DNATRule
	// Certain is false between stores that no fence puts in order.
	Certain bool
}

// IsStandby reports whether one container has the ports on two networks, which is no conflict.
func (s Shadow) IsStandby() bool { return s.Of.isOf(s.By.ID) || s.By.isOf(s.Of.ID) }

// IsWrong reports whether the rules that lose should win.
func (s Shadow) IsWrong() bool {
	if s.Of.Fate != Ensure {
		return false
	}
	return s.By.isStale(*s.Ahead) || s.By.Fate == Ensure && compare(s.Of, s.By, s.Rules.Family) < 0
}

// AwaitsCall reports whether the rules that lose should win, and cannot be put first until another call has ended.
func (s Shadow) AwaitsCall() bool {
	isLeftOver := s.By.isStale(*s.Ahead) // no wait for the winner would remove that
	return s.IsWrong() && (s.By.Busy || s.Of.Busy && !isLeftOver)
}

// Shadows compares every two attachments' installed rules that have a port in common.
func (p *Plan) Shadows() (shadows []Shadow) {
	for _, family := range xtables.Families() {
		var claims []*claim
		for _, d := range p.Decisions {
			for i, rules := range d.Installed {
				if rules.Family == family {
					claims = append(claims, &claim{Decision: d, dnats: rules.DNATRules, installed: &d.Installed[i]})
				}
			}
		}
		for _, c := range withConflicts(claims) {
			if c.Fate == Ensure && c.isStale() {
				continue // a running pod's earlier rules have nothing to lose
			}
			for i, conflict := range c.conflicts {
				if ahead, certain := p.isAhead(conflict, c); ahead && conflict.Decision != c.Decision {
					shadows = append(shadows, Shadow{c.Decision, conflict.Decision, c.installed, conflict.installed, c.contested[i], certain})
				}
			}
		}
	}
	return shadows
}

func (p *Plan) isAhead(conflict, c *claim) (ahead, certain bool) {
	isFenced := func(c *claim) bool { return p.Fences[c.address()].Digest != "" }
	switch {
	case conflict.store() == c.store():
		return firstSlotOf(conflict.installed) <= slotOf(c.installed).number, true
	case conflict.store() == hostport.Nftables && isFenced(c):
		return true, true
	case c.store() == hostport.Nftables && isFenced(conflict):
		return false, true
	}
	// Each may take the other's traffic, which matters to the one that runs.
	return c.Liveness.Life == pod.Alive || conflict.Liveness.Life != pod.Alive, false
}

// Missing returns the DNAT rules that the attachment's files speak of, and that the kernel lacks.
func (d *Decision) Missing() (missing []hostport.DNATRule) {
	have := hostport.IndexOf(d.DNATRules())
	desired := d.Desired
	if d.Record == nil && d.Pending != nil {
		desired = d.Pending.Value.Teardown.Request.Desired()
	}
	for _, rules := range desired {
		for _, f := range rules.DNATRules {
			isSame := func(found hostport.DNATRule) bool {
				return found.HostIP == f.HostIP && found.Target.Addr() == f.Target.Addr()
			}
			if !slices.ContainsFunc(have[f.Port], isSame) {
				missing = append(missing, f)
			}
		}
	}
	return missing
}

// LocalhostLinks returns the interfaces that must route 127.0.0.0/8 for the running pods.
func (p *Plan) LocalhostLinks() []string {
	var all []hostport.DesiredRules
	for _, d := range p.with(Ensure) {
		all = append(all, d.Desired...)
	}
	return localhostLinks(all)
}

func localhostLinks(all []hostport.DesiredRules) (links []string) {
	for _, desired := range all {
		if desired.ServesLocalhost() {
			route, err := pod.RouteTo(desired.Address.Addr())
			if err == nil && !route.Local && !slices.Contains(links, route.Link) {
				links = append(links, route.Link)
			}
		}
	}
	return links
}

// MayBeDeleted returns the running pods whose rules are going the way that a DEL removes them: its own, and
// nobody else's. The DEL of stock portmap takes no lock of ours, and the pod's interface outlives it for a moment.
func (p *Plan) MayBeDeleted() (ids []hostport.ID) {
	containers, anyRules := map[string]bool{}, false
	for _, d := range p.Decisions { // oldest first
		switch {
		case d.Fate == Remove && d.isOrphan():
			return nil // a DEL brings no rules back, as a saved ruleset does
		case d.Fate != Ensure || d.Fault == "":
			anyRules = anyRules || len(d.Installed) > 0 && len(ids) == 0
		case !d.LacksShared:
			ids, containers[d.ID.Container] = append(ids, d.ID), true
		}
	}
	if len(containers) > 1 && !anyRules {
		return nil // a reload took them all, and a new pod has made the shared rules again
	}
	return ids
}
