package reconcile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// planSteps raises fences, writes, removes and lifts fences. In that order a call that is killed has given no port to
// the wrong pod. Removals have transactions of their own, so that a dead pod's odd rule cannot fail an ADD.
func (p *Plan) planSteps() {
	for _, d := range p.with(Ensure) {
		d.Store = d.Record.Store
		if d.WriteErr = p.writeErr(d, d.Store); d.WriteErr != nil {
			p.moveToNftables(d, d.WriteErr)
		}
	}
	// A pod that moves is in another store than the pods that share its ports in turn.
	var claims []*claim
	for moved := true; moved; {
		claims, moved = p.claims(), false
		for _, c := range claims {
			if conflict := c.conflictInAnotherStore(); conflict != nil {
				moved = p.moveToNftables(c.Decision, conflict.inTheWay()) || moved
			}
		}
	}
	for _, d := range p.with(Ensure) {
		for _, desired := range d.Desired {
			if fault := d.faultIn(desired); fault != "" {
				d.Fault = cmp.Or(d.Fault, fmt.Sprintf("its %s rules %s", desired.Family, fault))
			}
		}
	}

	lifts := p.planFences(claims)
	for _, table := range p.Tables {
		p.addStep(Step{Operation: Operation{WriteRules, table}, Parts: order(table, claims)})
	}
	for _, table := range p.Tables {
		p.addStep(Step{Operation: Operation{RemoveRules, table}, Parts: p.removals(table)})
	}
	p.Steps = append(p.Steps, lifts...)
}

func (p *Plan) addStep(step Step) {
	if len(step.Parts)+len(step.Raise) > 0 {
		p.Steps = append(p.Steps, step)
	}
}

// writeErr is why a store cannot take the attachment's rules.
func (p *Plan) writeErr(d *Decision, store hostport.Store) (err error) {
	for _, desired := range d.Desired {
		table := Table{store, desired.Family}
		err = cmp.Or(err, d.Refused[Operation{WriteRules, table}], p.Unreadable[table])
	}
	return err
}

// moveToNftables takes what is wrong with iptables as one more fact for the choice of a back end.
func (p *Plan) moveToNftables(d *Decision, why error) (moved bool) {
	if d.Store == hostport.Nftables || d.Busy {
		return false
	}
	choice, err := node.Choose(node.Facts{
		Demand: d.Record.Request.Options.Engine, Iptables: why, Nftables: cmp.Or(p.NftablesErr, p.writeErr(d, hostport.Nftables)),
	})
	if err == nil {
		d.Store, d.Moved, d.WriteErr = choice.Store, why, nil
	} else if d.WriteErr != nil {
		d.WriteErr = err
	}
	return err == nil
}

func (c *claim) inTheWay() error {
	return cause.New(cause.StaleState, fmt.Sprintf("container %q has rules for its ports in %s, which may come first", c.ID.Container, c.store())).
		WithRemedy("if it is gone, run `portmap-shim repair --remove " + c.ID.Container + "`")
}

// faultIn says how a running pod's rules fall short in one family. It ends a sentence that starts "its rules".
func (d *Decision) faultIn(desired hostport.DesiredRules) string {
	table := Table{d.Store, desired.Family}
	own := d.installedIn(table)
	switch {
	case len(own) == 0 && len(desired.DNATRules) == 0:
		return ""
	case len(own) == 0:
		return "are missing"
	case len(own) > 1:
		return fmt.Sprintf("are in %s twice", d.Store)
	}
	wrong := desired.Difference(own[0].InstalledRules)
	switch {
	case wrong != "":
		return fmt.Sprintf("are wrong in %s: %s", d.Store, wrong)
	case desired.IsDoubledBy(own[0].InstalledRules) && !d.Written[table]:
		return fmt.Sprintf("are in %s twice", d.Store)
	case desired.LacksConditions(own[0].InstalledRules) && !d.Written[table]: // conditions need not leave a trace
		_, key := desired.Conditions()
		return fmt.Sprintf("are wrong in %s: %s is not applied", d.Store, key)
	case len(own[0].MissingShared) > 0:
		return fmt.Sprintf("get no traffic, because %s has no %s", d.Store, strings.Join(own[0].MissingShared, ", no "))
	}
	return ""
}

func (p *Plan) removals(table Table) (parts []Part) {
	for _, d := range p.Decisions {
		part := Part{Decision: d}
		for _, rules := range d.installedIn(table) {
			if d.isStale(rules) && d.canRemove(table) && !d.goesLater(rules) {
				part.Remove = append(part.Remove, rules.InstalledRules)
			}
		}
		if part.Remove != nil {
			parts = append(parts, part)
		}
	}
	return parts
}

// goesLater keeps an orphan's DNAT rules until its other rules are gone. Only their address
// proves it dead, so a call that is killed in between must leave that to the next.
func (d *Decision) goesLater(rules Installed) bool {
	goesFirst := func(other Installed) bool { return other.DNATRules == nil && d.canRemove(other.Table()) }
	return d.isOrphan() && rules.DNATRules != nil && slices.ContainsFunc(d.Installed, goesFirst)
}

func (d *Decision) canRemove(table Table) bool {
	return !d.Busy && d.Refused[Operation{RemoveRules, table}] == nil
}
