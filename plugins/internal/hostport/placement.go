package hostport

import (
	"iter"
	"slices"
)

// placement decides where restored plans go among the rules that are not written with them.
// Those may be a newer pod's, so a plan stays behind them unless they are known to rank lower.
type placement struct {
	groups   [][]Plan
	yielding map[Owner]bool
	members  map[ID]member
	// ahead is how many of a group's plans, from its winner on, stay ahead of an owner's rules.
	ahead map[rival]int
}

// member is a plan's group, and its position there.
type member struct{ group, position int }

// rival is an owner of other rules for a group's ports.
type rival struct {
	group int
	owner Owner
}

// newPlacement notes the order that the entries have before anything is written. Rules that
// stand behind a plan's keep that place, and so rank below the plans that beat it too.
func newPlacement(groups [][]Plan, yielding map[Owner]bool, entries []Entry) *placement {
	p := &placement{groups: groups, yielding: yielding, members: map[ID]member{}, ahead: map[rival]int{}}
	for g, group := range groups {
		for position, plan := range group {
			p.members[plan.ID] = member{g, position}
		}
	}
	for id, owner := range p.precedences(entries) {
		m := p.members[id]
		r := rival{m.group, owner}
		p.ahead[r] = max(p.ahead[r], m.position+1)
	}
	return p
}

// precedences yields each plan whose rules take a port from other rules, with the owner of those.
func (p *placement) precedences(entries []Entry) iter.Seq2[ID, Owner] {
	return func(yield func(ID, Owner) bool) {
		ids, byPort := ownersAmong(slices.Concat(p.groups...), entries), IndexEntries(entries)
		for i, entry := range entries {
			if ids[i] != (ID{}) {
				continue
			}
			for _, j := range byPort.Overlapping(entry.Forwards) {
				if j < i && ids[j] != (ID{}) && !yield(ids[j], entry.Owner) {
					return
				}
			}
		}
	}
}

// passes reports whether a plan goes ahead of an owner's rules.
func (p *placement) passes(id ID, owner Owner) bool {
	m := p.members[id]
	return p.yielding[owner] || m.position < p.ahead[rival{m.group, owner}]
}

// holdsIn reports whether the plans' rules are ahead of none that they may not pass.
func (p *placement) holdsIn(entries []Entry) bool {
	for id, owner := range p.precedences(entries) {
		if !p.passes(id, owner) {
			return false
		}
	}
	return true
}

// change replaces the plans' entries. A group that has nothing to pass goes last, where other calls cannot move it.
func (p *placement) change(entries []Entry) (change Change) {
	var others []Entry
	for i, id := range ownersAmong(slices.Concat(p.groups...), entries) {
		if id == (ID{}) {
			others = append(others, entries[i])
		} else {
			change.Remove = append(change.Remove, entries[i])
		}
	}
	byPort := IndexEntries(others)
	for _, group := range p.groups {
		insertions, last, behind := make([]Insertion, len(group)), true, -1
		for position, plan := range group {
			for _, i := range byPort.Overlapping(plan.Forwards) {
				if p.passes(plan.ID, others[i].Owner) {
					last = false
				} else {
					behind = max(behind, i)
				}
			}
			if insertions[position].Plan = plan; behind >= 0 {
				insertions[position].Behind = &others[behind]
			}
		}
		for _, insertion := range insertions {
			insertion.Last = last
			change.Insert = append(change.Insert, insertion)
		}
	}
	return change
}

// ownersAmong returns the ID of each entry's plan, or the zero ID.
func ownersAmong(plans []Plan, entries []Entry) []ID {
	var index OwnerIndex[Attachment]
	for _, plan := range plans {
		index.Add(Observed{ID: plan.ID}, plan.Attachment)
	}
	owners := make([]ID, len(entries))
	for i, entry := range entries {
		for _, a := range index.Find(entry.Owner) {
			if a.owns(entry) {
				owners[i] = a.ID
			}
		}
	}
	return owners
}
