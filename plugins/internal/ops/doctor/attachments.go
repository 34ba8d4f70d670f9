package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const runRepair = "run `portmap-shim repair`"

func (e *examiner) checkAttachments(inv *inventory.Inventory) {
	if !e.has(MissingCapability) {
		e.findCause(UnreadableRules, Error, "", inv.Err)
	}
	var unknown []string
	missing := map[*inventory.AttachmentState][]inventory.Row{}
	for _, row := range e.Rows {
		if row.State == inventory.Missing {
			missing[row.Of] = append(missing[row.Of], row)
		} else if row.Shadow != nil {
			e.checkShadow(row)
		}
	}
	for _, a := range inv.Attachments {
		owner, life, reason := a.Owner, a.Liveness.Life, a.Liveness.Reason
		switch {
		case a.Busy && (a.Pending == nil || a.Pending.Value.Attempts == 0): // its call is under way
		case a.Pending != nil:
			findPending(e, owner, "the teardown", a.Pending.Value)
		case a.Fault != "":
			e.find(MissingRules, Error, fmt.Sprintf("%s is running, but %s", owner, a.Fault), runRepair, missing[a]...)
		case len(a.Installed) == 0 && life == pod.Unknown:
			e.find(UnknownOwner, Warning, fmt.Sprintf("%s has a record and no rules, which repair will not restore: %s",
				owner, reason),
				"run repair where the runtime's network namespaces can be seen; if the pod is gone, with --remove "+
					owner.ShortContainer())
		case len(a.Installed) == 0:
		case life == pod.Dead:
			e.find(DeadOwner, Warning, fmt.Sprintf("%s still has rules for %s, and %s",
				owner, hostport.Brief(a.DNATRules()), reason), runRepair)
		case life == pod.Unknown:
			unknown = append(unknown, fmt.Sprintf("%s (%s: %s)", owner, hostport.Brief(a.DNATRules()), reason))
		}
	}
	if len(unknown) > 0 {
		e.find(UnknownOwner, Warning,
			"these have rules, and may be left from stock portmap or an earlier cluster: "+inventory.Some(unknown),
			"see `portmap-shim list`; for each that is gone, run `portmap-shim repair --remove CONTAINER-ID`")
	}
	for _, file := range inv.Unreadable {
		e.findUnreadable(file.Err)
	}
	for _, err := range e.Wrapper().Unreadable() {
		e.findUnreadable(err)
	}
	for _, teardown := range inv.Wrapped {
		findPending(e, teardown.Owner, "the teardown in "+teardown.Delegate, teardown.Value)
	}
}

func findPending[T any](e *examiner, owner inventory.Owner, what string, pending state.Pending[T]) {
	why, remedy := "its DEL was killed", runRepair
	if failure := pending.Cause; failure != nil {
		why = fmt.Sprintf("attempt %d failed with %s: %s", pending.Attempts, failure.Kind, failure.Detail())
		remedy = failure.Remedy + "; then " + runRepair
	}
	e.find(PendingTeardown, Error, fmt.Sprintf("%s of %s on network %s is %s; %s",
		what, owner, owner.Network, inventory.PendingFor(pending.Since), why), remedy,
		inventory.Row{Owner: owner})
}

func (e *examiner) findUnreadable(err error) {
	code := DamagedRecord
	if cause.Is(err, cause.VersionSkew) {
		code = NewerRecord
	}
	e.findCause(code, Warning, "", err)
}

func (e *examiner) checkShadow(row inventory.Row) {
	shadow := row.Shadow
	if row.Standby && !shadow.IsWrong() || row.Of.Busy || shadow.By.Busy {
		return
	}
	winner := e.OwnerOf(shadow.By.Attachment)
	verb := "takes"
	if !shadow.Certain {
		verb = "may take, from another store,"
	}
	evidence := fmt.Sprintf("%s %s the traffic to %s of %s", winner, verb, hostport.Brief(shadow.DNATRules), row.Owner)
	e.find(ShadowedPort, errorIf(row.Of.Liveness.Life == pod.Alive), evidence,
		explain.ShadowRemedy(explain.Step{}, row, winner).Remedy(), row)
}

// checkChained looks for the rules of bridge, ptp and firewall. A reload takes every pod's, so each kind is one finding.
func (e *examiner) checkChained(ctx context.Context, inv *inventory.Inventory) {
	missing, _ := inv.MissingChained(ctx) // a store that cannot be read has its own finding
	pods := map[string][]string{}
	for _, rules := range missing {
		kind := rules.String()
		pods[kind] = append(pods[kind], rules.Owner.String())
	}
	for _, kind := range slices.Sorted(maps.Keys(pods)) {
		e.find(MissingRules, Error, kind+" are missing for these running pods: "+inventory.Some(pods[kind]), runRepair)
	}
}

// checkLoopback takes the interfaces that must route 127.0.0.0/8 for the running pods.
func (e *examiner) checkLoopback(links []string) {
	guard := loopback.Observe(links)
	e.findUnsupported(NoLoopbackGuard, Warning, "host ports cannot be served safely at 127.0.0.1: ", guard.Err)
	if fault := guard.Fault(); fault != "" {
		e.find(NoLoopbackGuard, Warning, fault, runRepair)
	}
}
