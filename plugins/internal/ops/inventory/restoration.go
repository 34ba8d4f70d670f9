package inventory

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Restoration plans how the damaged attachments' rules are written again in a
// store. Running pods that share a port with one of them are written again too,
// which puts them all in the right order.
func (inv *Inventory) Restoration(store hostport.Store, damaged []*AttachmentState) hostport.Restoration {
	r := hostport.Restoration{Store: store, Yielding: map[hostport.Owner]bool{}}
	involved, isDamaged := slices.Clone(damaged), map[*AttachmentState]bool{}
	for _, a := range damaged {
		isDamaged[a] = true
	}
	for _, a := range inv.Attachments {
		if !isDamaged[a] && a.livesIn(store) && a.Dir == damaged[0].Dir {
			involved = append(involved, a)
		}
	}
	written := map[*AttachmentState]bool{}
	for _, family := range xtables.Families() {
		for _, group := range inv.conflictGroups(involved, family) {
			if !slices.ContainsFunc(group, func(m member) bool { return isDamaged[m.AttachmentState] && m.needsRules(store) }) {
				continue
			}
			var plans []hostport.Plan
			for _, m := range group {
				plans, written[m.AttachmentState] = append(plans, m.plan), true
			}
			r.Groups = append(r.Groups, plans)
		}
	}
	for _, a := range involved {
		if isDamaged[a] || written[a] {
			r.Attachments = append(r.Attachments, a.Observed)
		}
	}
	var pods hostport.PodAddresses
	for _, a := range inv.Attachments {
		for _, entry := range a.Entries {
			// Rules without a record may be a running pod's, unless their address is nobody's.
			isLeftover := a.Record == nil && len(entry.Forwards) > 0 && !entry.IsStock() && !entry.Unrecorded && pods.Lacks(entry.Forwards[0].Target.Addr())
			r.Yielding[entry.Owner] = a.Liveness.Life == hostport.Dead || isLeftover
		}
	}
	// An older pod in another data folder is not written again with them, so it must yield.
	for _, shadow := range inv.Shadows {
		if written[shadow.Attachment] && !written[shadow.By] && inv.isWrongOrder(shadow) {
			for _, entry := range shadow.By.Entries {
				r.Yielding[entry.Owner] = true
			}
		}
	}
	return r
}

// member is an attachment's part in one family.
type member struct {
	*AttachmentState
	plan hostport.Plan
}

func (m member) needsRules(store hostport.Store) bool {
	return m.Damage.Outranked || m.Record.Store != store ||
		slices.ContainsFunc(m.Damage.Plans, func(plan hostport.Plan) bool { return plan.Family == m.plan.Family })
}

// conflictGroups puts attachments together that share a port, directly or through others. Each group has its winner first.
func (inv *Inventory) conflictGroups(attachments []*AttachmentState, family xtables.Family) (groups [][]member) {
	var members []member
	var wanted []hostport.Entry
	for _, a := range attachments {
		for _, plan := range a.Record.Request.Plans() {
			if plan.Family == family {
				members, wanted = append(members, member{a, plan}), append(wanted, hostport.Entry{Forwards: plan.Forwards})
			}
		}
	}
	byPort, grouped := hostport.IndexEntries(wanted), make([]bool, len(members))
	for first := range members {
		var group []member
		for queue := []int{first}; len(queue) > 0; queue = queue[1:] {
			if i := queue[0]; !grouped[i] {
				grouped[i], group = true, append(group, members[i])
				queue = append(queue, byPort.Overlapping(wanted[i].Forwards)...)
			}
		}
		if group != nil {
			slices.SortStableFunc(group, func(a, b member) int { return inv.precedence(a.AttachmentState, b.AttachmentState, family) })
			groups = append(groups, group)
		}
	}
	return groups
}
