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

func (r *Repair) actionOf(task reconcile.Task) Action {
	action := Action{RestoresPorts: task.Kind == reconcile.Restore}
	action.Kind, action.What, action.Why = describe(task)
	if task.Of != nil {
		action.Owner = r.OwnerOf(task.Of.Attachment)
	}
	return action
}

func describe(task reconcile.Task) (kind Kind, what, why string) {
	d := task.Of
	fence := "the fence for " + task.Address.String()
	switch task.Kind {
	case reconcile.RaiseFence:
		if d == nil {
			return Restore, fence, "a pod in nftables must come before the rules that lead there"
		}
		return Restore, fence, "stale rules lead to that address"
	case reconcile.LiftFence:
		return Remove, fence, "no rule needs it"
	case reconcile.Restore:
		return Restore, rulesFor(d.Record.Request.DNATRules()), task.Why
	case reconcile.RemoveEarlier:
		return Remove, "the earlier rules in " + string(task.Store), "they belong in " + string(d.Store)
	}
	switch {
	case d.Pending != nil:
		return Finish, "the teardown", inventory.PendingFor(d.Pending.Value.Since)
	case d.Deleting:
		return Remove, leftOf(d), "--remove names it"
	}
	return Remove, leftOf(d), d.Liveness.Reason
}

// reportKept tells of what only the operator can decide, and of the teardowns that another process is trying.
func (r *Repair) reportKept() {
	for _, a := range r.Attachments {
		switch {
		case a.Busy && a.Pending != nil && a.Pending.Value.Attempts > 0:
			why := inventory.PendingFor(a.Pending.Value.Since) + ", and another process is trying it now"
			r.conclude(Action{Kind: Keep, Owner: a.Owner, What: "the teardown", Why: why}, nil)
		case !a.Busy && a.Liveness.Life == pod.Unknown:
			why := fmt.Sprintf("%s; if it is gone, use --remove %s", a.Liveness.Reason, a.Owner.ShortContainer())
			r.conclude(Action{Kind: Keep, Owner: a.Owner, What: leftOf(a.Decision), Why: why}, nil)
		}
	}
}

func leftOf(d *reconcile.Decision) string {
	if len(d.Installed) == 0 {
		return "the record"
	}
	return rulesFor(d.DNATRules())
}

func rulesFor(rules []hostport.DNATRule) string {
	if len(rules) == 0 {
		return "the empty rules"
	}
	return "the rules for " + hostport.Brief(rules)
}

// Detail is the action's line after the verb.
func (a Action) Detail() string {
	detail := a.What
	if a.Container != "" {
		detail += " of " + a.String()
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
func (r *Repair) Log(a Action) {
	if a.Kind != Keep && a.Kind != Finish {
		r.Node.Log.WithFields(logrus.Fields{"network": a.Network, "container": a.Container}).Info(a.Sentence(false))
	}
}
