package reconcile

import (
	"fmt"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// checkSafe returns an error if stale rules send a new pod other traffic than its own, or take that.
func (p *Plan) checkSafe(a hostport.Attachment) error {
	for _, address := range hostport.AddressesOf(a.Addresses) {
		fence, failure := p.NeededFences[address], p.FenceErrs[xtables.FamilyOf(address)]
		if fence == nil || failure == nil {
			continue
		}
		if harmful := hostport.IndexOf(a.DNATRules()).Unmatched(hostport.DNATRulesOf(fence.Stale)); len(harmful) > 0 {
			return tryAgain("the stale rules for %s, which lead to %s, can be neither removed nor fenced: %s",
				hostport.Brief(harmful), address, cause.Of(failure).Detail())
		}
	}
	for _, s := range p.Shadows() {
		isStuck := s.By.isStale(*s.Ahead) && !s.By.Busy
		if s.Of.Adding && isStuck && len(hostport.IndexOf(s.Ahead.DNATRules).Unmatched(s.DNATRules)) > 0 {
			return tryAgain("the rules of %s for %s could not be removed from %s, and may come before those in %s",
				s.Ahead.Owner, hostport.Brief(s.DNATRules), s.Ahead.Store, s.Rules.Store)
		}
	}
	return nil
}

// logConflicts warns of the other rules that an ADD has met.
func (r *Reconciler) logConflicts(result Result) {
	about := func(other *Decision, ports []hostport.DNATRule) *logrus.Entry {
		return r.Log.WithField("ports", hostport.Brief(ports)).WithField("otherContainer", other.ID.Container)
	}
	for _, task := range result.Tasks {
		switch {
		case task.Kind == RemoveEarlier && task.Err != nil:
			logging.Failure(r.Log, task.Err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
		case task.Kind == TearDown && task.Err == nil && len(task.Of.Installed) > 0 && task.Of.Pending == nil:
			about(task.Of, task.Of.DNATRules()).Warn("removed the rules of a dead pod: " + task.Of.Liveness.Reason)
		}
	}
	for _, s := range result.Shadows() {
		switch {
		case s.Certain && s.IsStandby() && !s.IsWrong():
		case s.Of.Adding:
			about(s.By, s.DNATRules).Warnf("other rules for these ports, in %s, may get the traffic", s.Ahead.Store)
		case s.By.Adding && s.Certain:
			about(s.Of, s.DNATRules).Warn("another container has these ports too; this one is newer, and gets the traffic")
		}
	}
}

// tryAgain is a failure with the CNI code for that.
func tryAgain(format string, values ...any) error {
	failure := cause.New(cause.StaleState, fmt.Sprintf(format, values...)).
		WithRemedy("fix what `portmap-shim doctor` gives as the teardown's cause, then run `portmap-shim repair`")
	failure.Err = types.NewError(types.ErrTryAgainLater, logging.Message(failure), "")
	return failure
}
