package reconcile

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// planFences fences stale rules that could not be removed, until they are seen to be gone.
// It also gives an empty fence to rules in iptables that must yield to a pod in nftables.
// It adds the steps that raise fences, and returns those that lift them.
func (p *Plan) planFences(claims []*claim) (lifts []Step) {
	p.NeededFences = map[netip.Addr]*hostport.Fence{}
	for _, c := range claims {
		switch {
		case len(c.dnats) == 0:
		case c.isStale() && p.isStuck(c):
			p.fence(c.installed.InstalledRules)
		case c.stays() && p.mustYield(c):
			p.fenceAt(c.address())
		}
	}
	for _, table := range p.Tables {
		for _, d := range p.Decisions {
			if p.Unreadable[table] != nil && d.Pending != nil {
				p.fence(hostport.InstalledRules{Store: table.Store, Family: table.Family, DNATRules: d.formerDNATRules(table.Family)})
			}
		}
	}
	for _, c := range claims {
		if len(c.dnats) == 0 || c.isStale() {
			continue
		}
		if fence := p.NeededFences[c.address()]; fence != nil {
			fence.Wanted = append(fence.Wanted, hostport.IndexOf(hostport.DNATRulesOf(fence.Stale)).Overlapping(c.dnats)...)
		}
	}
	for _, family := range xtables.Families() {
		if p.FenceErrs[family] != nil {
			continue
		}
		operation := Operation{ChangeFences, Table{hostport.Nftables, family}}
		raise, lift := p.fenceChanges(family)
		p.addStep(Step{Operation: operation, Raise: raise})
		if lift != nil {
			lifts = append(lifts, Step{Operation: operation, Lift: lift})
		}
	}
	return lifts
}

// isStuck reports whether stale rules need a fence. Those of a DEL that is under way do only if their address is in use.
func (p *Plan) isStuck(c *claim) bool {
	hasFailed := c.Refused[Operation{RemoveRules, c.installed.Table()}] != nil || c.Pending != nil && c.Pending.Value.Attempts > 0
	_, isFenced := p.Fences[c.address()]
	return hasFailed || isFenced || c.Busy && c.Fate == Remove && len(p.podsByAddress[c.address()]) > 0
}

// mustYield goes by the fence that there is if the age of the rules in nftables is not known.
func (p *Plan) mustYield(c *claim) bool {
	_, isFenced := p.Fences[c.address()]
	return c.store() != hostport.Nftables && slices.ContainsFunc(c.conflicts, func(conflict *claim) bool {
		switch {
		case conflict.store() != hostport.Nftables || conflict.isStale():
			return false
		case conflict.Fate != Ensure:
			return isFenced
		}
		return c.Fate != Ensure || c.isStale() || c.losesTo(conflict)
	})
}

func (p *Plan) fenceAt(address netip.Addr) *hostport.Fence {
	if p.NeededFences[address] == nil {
		p.NeededFences[address] = &hostport.Fence{Address: address}
	}
	return p.NeededFences[address]
}

func (p *Plan) fence(stale hostport.InstalledRules) {
	byAddress := map[netip.Addr][]hostport.DNATRule{}
	for _, f := range stale.DNATRules {
		byAddress[f.Target.Addr()] = append(byAddress[f.Target.Addr()], f)
	}
	for address, dnats := range byAddress {
		fence := p.fenceAt(address)
		stale.DNATRules = dnats
		fence.Stale = append(fence.Stale, stale)
	}
}

// formerDNATRules are those that the files of an attachment speak of.
func (d *Decision) formerDNATRules(family xtables.Family) (dnats []hostport.DNATRule) {
	var plans []hostport.DesiredRules
	if d.Pending != nil {
		plans = d.Pending.Value.Teardown.Request.Desired()
	}
	if d.Fate == Remove {
		plans = append(plans, d.Desired...)
	}
	for _, plan := range plans {
		if plan.Family == family {
			dnats = append(dnats, plan.DNATRules...)
		}
	}
	return dnats
}

func (p *Plan) isFenced(a *Attachment) bool {
	return slices.ContainsFunc(a.Installed, func(rules Installed) bool {
		return len(rules.DNATRules) > 0 && slices.Contains(p.Fences[rules.DNATRules[0].Target.Addr()].Labels, rules.Label())
	})
}

// fenceChanges leaves a fence as it is while a table cannot be read, unless it stops a running pod.
func (p *Plan) fenceChanges(family xtables.Family) (raise []hostport.Fence, lift []netip.Addr) {
	isBlind := slices.ContainsFunc(p.Tables, func(table Table) bool { return table.Family == family && p.Unreadable[table] != nil })
	addresses := slices.AppendSeq(slices.Collect(maps.Keys(p.NeededFences)), maps.Keys(p.Fences))
	slices.SortFunc(addresses, netip.Addr.Compare)

	for _, address := range slices.Compact(addresses) {
		switch needed, digest := p.NeededFences[address], p.Fences[address].Digest; {
		case xtables.FamilyOf(address) != family:
		case needed == nil && !isBlind:
			lift = append(lift, address)
		case needed == nil, isBlind && digest != "" && needed.Wanted == nil:
		case needed.Digest() != digest:
			raise = append(raise, *needed)
		}
	}
	return raise, lift
}
