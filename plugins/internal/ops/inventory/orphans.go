package inventory

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// addOrphan makes an attachment for rules that have no record. The conflists, the
// wrapper's pending teardowns and the runtime's cache may say whose they are.
func (inv *Inventory) addOrphan(rules hostport.Owner, cache *hostport.OwnerIndex[netconf.CachedAttachment]) *AttachmentState {
	id := hostport.ID{Network: string(rules.Network), Container: string(rules.Container), Interface: string(rules.Interface)}
	a := inv.add(&AttachmentState{
		Observed: hostport.Observed{ID: id, RuleOwner: rules}, Dir: inv.source.Dirs[0],
		Owner: Owner{Container: cmp.Or(id.Container, rules.Hash), Network: id.Network}, Liveness: hostport.Liveness{Reason: "there is no record of it"},
	})
	for _, list := range inv.source.Lists {
		if rules.Network.Names(list.Name) {
			a.Owner.Network = list.Name
		}
	}
	for _, teardown := range inv.Wrapped {
		if rules.MayBe(teardown.Key) {
			a.Owner, a.Wrapped = teardown.Owner, true
			a.Liveness = hostport.Liveness{Life: hostport.Dead, Reason: "its teardown in " + teardown.Delegate + " is pending"}
			return a
		}
	}
	for _, cached := range cache.Find(rules) {
		if rules.MayBe(idOf(cached)) {
			a.Owner = ownerNamed(idOf(cached), cached.Pod)
			if _, runs := inv.RunningPod(cached); runs {
				a.Liveness = hostport.Liveness{Life: hostport.Alive, Reason: "the runtime has it, and its interface has its address"}
			}
		}
	}
	return a
}

// judgeOrphans finds the rules without a record that do harm, and whose pod is
// certainly gone. Loading a saved ruleset brings such rules back.
func (inv *Inventory) judgeOrphans() {
	orphans := slices.DeleteFunc(slices.Clone(inv.Attachments), func(a *AttachmentState) bool {
		return a.Record != nil || a.Liveness.Life != hostport.Unknown || len(a.Forwards()) == 0
	})
	if len(orphans) == 0 {
		return
	}
	// Only pods whose interface was found count, which also shows that interfaces can be found on this node.
	holders := map[netip.Addr]Owner{}
	var wanted []hostport.Forward
	for _, a := range inv.Attachments {
		if a.isRestorable() && a.Record.Netns.Link != nil {
			wanted = append(wanted, a.Record.Request.Forwards()...)
			for _, address := range a.Record.Netns.Link.Addresses {
				holders[address] = a.Owner
			}
		}
	}
	running, pods := hostport.IndexOf(wanted), &hostport.PodAddresses{}
	for _, a := range orphans {
		address := a.Forwards()[0].Target.Addr()
		holder, isHeld := holders[address]
		if cached, isCached := inv.latestAt()[address]; isCached && !isHeld {
			_, isHeld = inv.RunningPod(cached)
			holder = ownerNamed(idOf(cached), cached.Pod)
		}
		switch {
		case isHeld && !a.IsContainer(holder.Container):
			a.Liveness = hostport.Liveness{Life: hostport.Dead, Reason: fmt.Sprintf("its address %s now belongs to %s", address, holder)}
		case len(running.Overlapping(a.Forwards())) > 0 && !slices.ContainsFunc(a.Forwards(), func(f hostport.Forward) bool { return !pods.Lacks(f.Target.Addr()) }):
			a.Liveness = hostport.Liveness{Life: hostport.Dead, Reason: fmt.Sprintf("no pod has its address %s, and a running pod needs its port", address)}
		}
	}
}
