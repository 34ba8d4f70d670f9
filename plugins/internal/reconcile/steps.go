package reconcile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// planSteps puts writes first, and removals in transactions of their own, so that a dead pod's odd rule cannot fail an ADD.
func (p *Plan) planSteps() {
	for _, d := range p.with(Ensure) {
		d.Store = d.Record.Store
		if d.WriteErr = p.writeErr(d); d.WriteErr != nil {
			p.moveToNftables(d, d.WriteErr)
		}
	}
	claims := p.claims()
	for moved := true; moved; {
		moved = false
		for _, c := range claims {
			if c.desired == nil {
				continue
			}
			if rival := c.mustLeaveIptables(); rival != nil {
				moved = p.moveToNftables(c.Decision, rival.inTheWay()) || moved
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

	for _, table := range p.Tables {
		p.addStep(Step{Operation: Operation{WriteRules, table}, Parts: order(table, claims)})
	}
	p.planFences(claims)
	for _, table := range p.Tables {
		p.addStep(Step{Operation: Operation{RemoveRules, table}, Parts: p.removals(table)})
	}
}

func (p *Plan) addStep(step Step) {
	if len(step.Parts)+len(step.Raise)+len(step.Lift) > 0 {
		p.Steps = append(p.Steps, step)
	}
}

// writeErr is why the attachment's store cannot take its rules.
func (p *Plan) writeErr(d *Decision) (err error) {
	for _, desired := range d.Desired {
		table := Table{d.Store, desired.Family}
		err = cmp.Or(err, d.Refused[Operation{WriteRules, table}])
		if d.Adding {
			err = cmp.Or(err, p.Unreadable[table])
		}
	}
	return err
}

// moveToNftables takes what is wrong with iptables as one more fact for the choice of a back end.
func (p *Plan) moveToNftables(d *Decision, why error) (moved bool) {
	if d.Store == hostport.Nftables || d.Busy {
		return false
	}
	choice, err := node.Choose(node.Facts{Demand: d.Record.Request.Options.Engine, Iptables: why, Nftables: p.NoNftables})
	if err != nil {
		if d.WriteErr != nil {
			d.WriteErr = err
		}
		return false
	}
	d.Store, d.Moved = choice.Store, why
	if err := p.writeErr(d); err != nil {
		d.WriteErr = joinCauses(d.WriteErr, err)
	} else {
		d.WriteErr = nil
	}
	return true
}

func (c *claim) inTheWay() error {
	return cause.New(cause.StaleState, fmt.Sprintf("container %q has rules for its ports in %s, which may come first", c.ID.Container, c.store())).
		WithRemedy("if it is gone, run `portmap-shim repair --remove " + c.ID.Container + "`")
}

// faultIn says how a running pod's rules fall short in one family. It ends a sentence that starts "its rules".
func (d *Decision) faultIn(desired hostport.Plan) string {
	table := Table{d.Store, desired.Family}
	own := d.installedIn(table)
	switch {
	case len(own) == 0 && len(desired.Forwards) == 0:
		return ""
	case len(own) == 0:
		return "are missing"
	case len(own) > 1:
		return fmt.Sprintf("are in %s twice", d.Store)
	}
	wrong := desired.Difference(own[0].Entry)
	switch {
	case wrong != "":
		return fmt.Sprintf("are wrong in %s: %s", d.Store, wrong)
	case desired.IsDoubledBy(own[0].Entry) && !d.Written[table]:
		return fmt.Sprintf("are in %s twice", d.Store)
	case desired.LacksConditions(own[0].Entry) && !d.Written[table]: // conditions need not leave a trace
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
			if d.isStale(rules) && d.canRemove(table) {
				part.Remove = append(part.Remove, rules.Entry)
			}
		}
		if part.Remove != nil {
			parts = append(parts, part)
		}
	}
	return parts
}

func (d *Decision) canRemove(table Table) bool {
	return !d.Busy && d.Refused[Operation{RemoveRules, table}] == nil
}

// claim is an attachment's ports in one family: a running pod's that can be written, or else rules as they are installed.
type claim struct {
	*Decision
	family   xtables.Family
	forwards []hostport.Forward
	// desired is nil for rules that stay where they are, or go. installed is nil if a running pod has none in its store.
	desired   *hostport.Plan
	installed *Installed
	// rivals are the other claims to one of its ports.
	rivals []*claim
}

func (c *claim) store() hostport.Store {
	if c.desired != nil {
		return c.Store
	}
	return c.installed.Store
}

func (c *claim) isStale() bool { return c.desired == nil && c.Decision.isStale(*c.installed) }

// stays is false of stale rules whose removal has yet to be tried.
func (c *claim) stays() bool { return !c.isStale() || !c.canRemove(c.installed.Table()) }

// claims returns those of each family in turn, the running pods' first and in the order in which they get a port.
func (p *Plan) claims() (all []*claim) {
	for _, family := range xtables.Families() {
		var running, others []*claim
		for _, d := range p.Decisions {
			desired := d.desiredIn(family)
			isWritable := d.Fate == Ensure && desired != nil && !d.Busy && d.WriteErr == nil && p.Unreadable[Table{d.Store, family}] == nil
			own := &claim{Decision: d, family: family, desired: desired}
			for i, rules := range d.Installed {
				switch {
				case rules.Family != family:
				case isWritable && rules.Store == d.Store:
					own.installed = &d.Installed[i]
				default:
					others = append(others, &claim{Decision: d, family: family, forwards: rules.Forwards, installed: &d.Installed[i]})
				}
			}
			if isWritable {
				own.forwards = desired.Forwards
				running = append(running, own)
			}
		}
		slices.SortStableFunc(running, func(a, b *claim) int { return compare(a.Decision, b.Decision, family) })
		all = append(all, withRivals(append(running, others...))...)
	}
	return all
}

func withRivals(claims []*claim) []*claim {
	lists := make([][]hostport.Forward, len(claims))
	for i, c := range claims {
		lists[i] = c.forwards
	}
	for i, positions := range hostport.Overlaps(lists) {
		for _, j := range positions {
			claims[i].rivals = append(claims[i].rivals, claims[j])
		}
	}
	return claims
}
