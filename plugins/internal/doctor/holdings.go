package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
)

const runRepair = "run `portmap-shim repair`"

func (e *exam) checkHoldings(ctx context.Context, survey *hostport.Survey) {
	if survey.Err != nil && !e.has(MissingCapability) {
		e.findCause(UnreadableRules, Error, "", survey.Err)
	}
	var unjudged []string
	for _, h := range survey.Holdings {
		owner := e.site.OwnerOf(h)
		switch damage, _ := survey.Examine(ctx, h); {
		case h.Pending != nil:
			e.findPending(owner, "the teardown", h.Pending.Value.Since, h.Pending.Value.Attempts, h.Pending.Value.Cause)
		case damage.Fault != "":
			e.find(MissingRules, Error, fmt.Sprintf("%s is running, but %s", owner, damage), runRepair)
		case len(h.Entries) == 0 && owner.Verdict.Life == hostport.Unknown:
			e.find(UnknownOwner, Warning, fmt.Sprintf("%s has a record and no rules, which repair will not restore: %s", owner, owner.Verdict.Reason),
				"run repair where the runtime's network namespaces can be seen; if the pod is gone, with --remove "+owner.ShortContainer())
		case len(h.Entries) == 0:
		case owner.Verdict.Life == hostport.Dead:
			e.find(DeadOwner, Warning, fmt.Sprintf("%s still has rules for %s, and %s", owner, hostport.Brief(h.Forwards()), owner.Verdict.Reason), runRepair)
		case owner.Verdict.Life == hostport.Unknown:
			unjudged = append(unjudged, fmt.Sprintf("%s (%s: %s)", owner, hostport.Brief(h.Forwards()), owner.Verdict.Reason))
		}
	}
	if len(unjudged) > 0 {
		e.find(UnknownOwner, Warning, "these have rules, and may be left from stock portmap or an earlier cluster: "+inventory.Some(unjudged),
			"see `portmap-shim list`; for each that is gone, run `portmap-shim repair --remove CONTAINER-ID`")
	}
	e.checkShadows(survey)
	for _, file := range survey.Unreadable {
		e.findUnreadable(file.Err)
	}
	for _, wrapper := range e.site.Wrappers() {
		for _, err := range wrapper.Unreadable() {
			e.findUnreadable(err)
		}
		for _, mark := range wrapper.Pending() {
			if mark.Usable() {
				e.findPending(inventory.OwnerOfMark(mark), "the teardown in "+mark.Delegate, mark.Value.Since, mark.Value.Attempts, mark.Value.Cause)
			} else {
				e.findUnreadable(mark.Err)
			}
		}
	}
}

func (e *exam) findPending(owner inventory.Owner, what string, since time.Time, attempts int, failure *cause.Error) {
	why, remedy := "its DEL was killed", runRepair
	if failure != nil {
		why, remedy = fmt.Sprintf("try %d met %s: %s", attempts, failure.Kind, failure.Detail()), failure.Remedy+"; then "+runRepair
	}
	e.find(PendingTeardown, Error, fmt.Sprintf("%s of %s on network %s is %s; %s", what, owner, owner.Network, inventory.PendingFor(since), why), remedy)
}

func (e *exam) findUnreadable(err error) {
	if cause.Is(err, cause.VersionSkew) {
		e.findCause(NewerRecord, Warning, "", err)
	} else {
		e.findCause(DamagedRecord, Warning, "", err)
	}
}

func (e *exam) checkShadows(survey *hostport.Survey) {
	for _, shadow := range survey.Shadows() {
		loser, winner := e.site.OwnerOf(shadow.Holding), e.site.OwnerOf(shadow.By)
		if loser.Verdict.Life == hostport.Dead || !shadow.Hides() {
			continue
		}
		verb, remedy := "takes", "give one of the two pods another host port"
		if !shadow.Certain {
			verb = "may take, from another store,"
		}
		switch {
		case winner.Verdict.Life == hostport.Dead:
			remedy = runRepair
		case winner.Verdict.Life == hostport.Unknown:
			remedy = "if it is gone, run `portmap-shim repair --remove " + winner.ShortContainer() + "`"
		case loser.Verdict.Life == hostport.Unknown:
			remedy = "if the second is gone, run `portmap-shim repair --remove " + loser.ShortContainer() + "`"
		}
		e.find(ShadowedPort, errorIf(loser.Verdict.Life == hostport.Alive), fmt.Sprintf("%s %s the traffic to %s of %s", winner, verb, hostport.Brief(shadow.Forwards), loser), remedy)
	}
}
