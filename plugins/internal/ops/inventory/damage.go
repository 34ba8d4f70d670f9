package inventory

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Damage is what is wrong with a running pod's rules. The zero value is none.
type Damage struct {
	// Fault says what is missing or wrong.
	Fault string
	// Plans are those whose rules must be written again.
	Plans []hostport.Plan
	// Missing are the forwards that no rule carries out.
	Missing []hostport.Forward
	// Outranked is true if rules that should come after the pod's are ahead of them.
	Outranked bool
	// MayBeDeleting is true if its rules are gone and the shared ones are not, as after the DEL of stock portmap.
	MayBeDeleting bool
	// Strays are the entries that its last ADD could not remove.
	Strays []hostport.Entry
}

// NeedsRestore reports whether rules must be written.
func (d Damage) NeedsRestore() bool { return d.Fault != "" || d.Outranked }

func (d Damage) String() string { return cmp.Or(d.Fault, "an older pod's rules are ahead of its own") }

// findDamage compares a running pod's record with the kernel.
func (inv *Inventory) findDamage(a *AttachmentState) {
	if !a.isRestorable() {
		return
	}
	inv.followRules(a)
	d := Damage{Strays: a.strays()}
	for _, plan := range a.Record.Request.Plans() {
		if inv.table(a.Record.Store, plan.Family) == nil {
			return
		}
		fault, err := inv.faultOf(a, plan)
		if err != nil {
			inv.Err = cmp.Or(inv.Err, err)
			return
		}
		if fault != "" {
			d.Plans, d.Missing = append(d.Plans, plan), append(d.Missing, missingFrom(a.Entries, plan)...)
			// Until these are right, those in another store may be what keeps the ports open.
			d.Strays = slices.DeleteFunc(d.Strays, func(e hostport.Entry) bool { return e.Family == plan.Family })
			shared, _ := inv.table(a.Record.Store, plan.Family).MissingShared(plan)
			d.MayBeDeleting = len(a.Entries) == 0 && len(shared) == 0
		}
		if fault != "" && d.Fault == "" {
			d.Fault = fmt.Sprintf("its %s rules %s", plan.Family, fault)
		}
	}
	if (d.Fault != "" || len(d.Strays) > 0) && !a.isChanging() {
		a.Damage = d
	}
}

// followRules corrects the record's store if all the rules are whole in another. A
// repair or an ADD that was killed while it moved them has not said so in the record.
func (inv *Inventory) followRules(a *AttachmentState) {
	if len(a.Entries) == 0 || a.Entries[0].Store == a.Record.Store || inv.Err != nil {
		return
	}
	record := *a.Record
	record.Store = a.Entries[0].Store
	isElsewhere := func(e hostport.Entry) bool { return e.Store != record.Store }
	isFaulty := func(plan hostport.Plan) bool {
		fault, err := inv.faultOf(a, plan)
		return fault != "" || err != nil
	}
	if !slices.ContainsFunc(a.Entries, isElsewhere) && !slices.ContainsFunc(record.Request.Plans(), isFaulty) {
		a.Record = &record
	}
}

// faultOf judges the rules in the record's store. If that has none, any store may carry the plan out.
func (inv *Inventory) faultOf(a *AttachmentState, plan hostport.Plan) (fault string, err error) {
	fault, _ = plan.Fault(nil, nil)
	for _, t := range inv.tables {
		own := slices.DeleteFunc(slices.Clone(a.Entries), func(e hostport.Entry) bool { return e.Store != t.store || e.Family != t.family })
		switch {
		case t.family != plan.Family || len(own) == 0:
		case t.store == a.Record.Store:
			return plan.Fault(t.Ruleset, own)
		case fault != "" && err == nil:
			fault, err = plan.Fault(t.Ruleset, own)
		}
	}
	return fault, err
}

func missingFrom(entries []hostport.Entry, plan hostport.Plan) []hostport.Forward {
	have := hostport.IndexOf(hostport.ForwardsOf(entries))
	return slices.DeleteFunc(slices.Clone(plan.Forwards), func(f hostport.Forward) bool {
		return slices.ContainsFunc(have[f.Port], func(found hostport.Forward) bool {
			return found.HostIP == f.HostIP && found.Target.Addr() == f.Target.Addr()
		})
	})
}

// strays are the entries of a family in which the pod has no address, and those in
// another store than its record names, once that one has the family's rules or needs none.
func (a *AttachmentState) strays() (strays []hostport.Entry) {
	request := a.Record.Request
	for _, entry := range a.Entries {
		inPlace := func(e hostport.Entry) bool { return e.Store == a.Record.Store && e.Family == entry.Family }
		hasPorts := slices.ContainsFunc(request.Mappings, func(m hostport.Mapping) bool { return m.In(entry.Family) })
		if !slices.Contains(request.Families(), entry.Family) || !inPlace(entry) && (!hasPorts || slices.ContainsFunc(a.Entries, inPlace)) {
			strays = append(strays, entry)
		}
	}
	return strays
}
