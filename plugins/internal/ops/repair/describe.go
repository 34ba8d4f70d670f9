package repair

import (
	"fmt"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

func (p *pass) actionOf(task reconcile.Task) (action Action) {
	d := task.Of
	if d != nil {
		action.Owner = p.source.OwnerOf(d.Attachment)
	}
	is := func(kind Kind, what, why string) Action {
		action.Kind, action.What, action.Why = kind, what, why
		return action
	}
	switch {
	case task.Kind == reconcile.RaiseFence && d == nil:
		return is(Restore, "the fence for "+task.Address.String(), "a pod in nftables must come before the rules that lead there")
	case task.Kind == reconcile.RaiseFence:
		return is(Restore, "the fence for "+task.Address.String(), "stale rules lead to that address")
	case task.Kind == reconcile.LiftFence:
		return is(Remove, "the fence for "+task.Address.String(), "no rule needs it")
	case task.Kind == reconcile.Restore:
		action.RestoresPorts = true
		return is(Restore, rulesFor(d.Record.Request.DNATRules()), task.Why)
	case task.Kind == reconcile.RemoveEarlier:
		return is(Remove, "the earlier rules in "+string(task.Store), "they belong in "+string(d.Store))
	case d.Pending != nil:
		return is(Finish, "the teardown", inventory.PendingFor(d.Pending.Value.Since))
	case d.Deleting:
		return is(Remove, leftOf(d), "--remove names it")
	}
	return is(Remove, leftOf(d), d.Liveness.Reason)
}

// reportKept tells of what only the operator can decide, and of the teardowns that another process is trying.
func (p *pass) reportKept() {
	for _, a := range p.inv.Attachments {
		switch {
		case a.Busy && a.Pending != nil && a.Pending.Value.Attempts > 0:
			why := inventory.PendingFor(a.Pending.Value.Since) + ", and another process is trying it now"
			p.report(Action{Kind: Keep, Owner: a.Owner, What: "the teardown", Why: why})
		case !a.Busy && a.Liveness.Life == pod.Unknown:
			why := fmt.Sprintf("%s; if it is gone, use --remove %s", a.Liveness.Reason, a.Owner.ShortContainer())
			p.report(Action{Kind: Keep, Owner: a.Owner, What: leftOf(a.Decision), Why: why})
		}
	}
}

func leftOf(d *reconcile.Decision) string {
	if len(d.Installed) == 0 {
		return "the record"
	}
	return rulesFor(d.DNATRules())
}

func rulesFor(forwards []hostport.DNATRule) string {
	if len(forwards) == 0 {
		return "the empty rules"
	}
	return "the rules for " + hostport.Brief(forwards)
}

// Detail is the action's line after the verb.
func (a Action) Detail() string {
	detail := a.What
	if a.Container != "" {
		detail = fmt.Sprintf("%s of %s", detail, a.Owner)
	}
	detail += ": " + a.Why
	if a.Failure != nil {
		detail += "; " + a.Failure.Error()
	}
	return detail
}

// Sentence says what was done, or in a dry run what would be.
func (a Action) Sentence(dryRun bool) string {
	verb := strings.TrimSuffix(string(a.Kind), "e") + "ed"
	switch {
	case a.Failure != nil:
		verb = "could not " + string(a.Kind)
	case a.Kind == Keep:
		verb = "kept"
	case dryRun:
		verb = "would " + string(a.Kind)
	}
	return verb + " " + a.Detail()
}

// Log writes the action to the node's log. A teardown writes its own line.
func (a Action) Log(log *logrus.Entry) {
	if a.Kind != Keep && a.Kind != Finish {
		log.WithFields(logrus.Fields{"network": a.Network, "container": a.Container}).Info(a.Sentence(false))
	}
}
