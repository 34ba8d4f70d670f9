package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// undoLimit is the time that a failed ADD gets, beyond its own, to remove what it wrote.
const undoLimit = 2 * time.Second

// syncOwn is Sync for the attachment of a call, whose lock the caller holds.
func (r *Reconciler) syncOwn(ctx context.Context, in Intent) Result {
	in.Patience = state.LeastBudget
	return r.Sync(ctx, Scope{IDs: []hostport.ID{in.Own}}, in)
}

// Add makes the node forward the attachment's ports, in place of any that it had. It tries the
// given store first, and returns the one that has the rules. If it fails, it leaves no new rule.
func (r *Reconciler) Add(ctx context.Context, store hostport.Store, a hostport.Attachment, identity pod.Identity) (hostport.Store, error) {
	localhost := sync.OnceValue(func() loopback.State { return loopback.Observe(localhostLinks(a.Desired())) })
	go localhost() // while the rules are written

	// This ADD cancels only the DELs that came before it.
	earlierDels := r.State.Teardowns().Overlapping(a.ID)
	unlock, err := r.State.Lock(ctx, state.LockOf(a.ID))
	if err != nil {
		return store, err
	}
	defer unlock()

	// The record comes first, so that the rules of a killed ADD have an owner.
	earlier := r.State.Records().Get(a.ID)
	record := r.newRecord(a, identity, store)
	unrecorded := r.State.Records().Put(a.ID, record) != nil

	result := r.syncOwn(ctx, Intent{Own: a.ID, Record: &record, Unrecorded: unrecorded})
	own := result.Of(a.ID)
	if err = own.WriteErr; err == nil {
		err = cmp.Or(r.checkSafe(result, a), r.serveLocalhost(localhost()))
	}
	if err != nil {
		r.undo(ctx, a, earlier, result)
		return own.Store, err
	}
	r.State.Teardowns().Cancel(earlierDels)
	return own.Store, nil
}

// newRecord dates an ADD. A repeated one makes its container the newest. One that joins a network takes the container's age.
func (r *Reconciler) newRecord(a hostport.Attachment, identity pod.Identity, store hostport.Store) state.Record {
	now := pod.Uptime()
	record := state.Record{
		Request: a, Netns: identity, Store: store, Outcome: state.Adding,
		Time: time.Now().UTC(), Uptime: now, Joined: now, Age: state.Age{LastLink: pod.LastLink()},
	}
	for _, file := range r.State.Records().Of(a.ID.Container) {
		switch other := file.Value; {
		case file.Err != nil || len(r.State.Teardowns().Overlapping(file.Key)) > 0:
		case file.Key == a.ID && other.Netns.IsSame(identity):
			record.Joined, record.Age = other.Joined, state.Age{Rank: now, LastLink: pod.LastLink()}
		case file.Key != a.ID && other.Rank > record.Rank && other.Netns.Liveness(r.Node.Host).Life == pod.Alive:
			record.Age = other.Age
		}
	}
	return record
}

// undo puts back what there was before a failed ADD.
func (r *Reconciler) undo(ctx context.Context, a hostport.Attachment, earlier *recordFile, failed Result) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	switch {
	case earlier != nil && earlier.Err == nil:
		if failed.Changed {
			earlier.Value.Outcome = state.Adding // so its rules are written again
		}
		_ = r.State.Records().Put(a.ID, earlier.Value) // it logs
		if failed.Tried {
			r.syncOwn(ctx, Intent{Own: a.ID})
		}
	case failed.Tried: // a command that was killed at the deadline may have committed all the same
		if err := r.tearDown(ctx, r.enqueue(a)); err != nil {
			logging.Failure(r.Log, err).Warn("the rules of a failed ADD could not be removed; a later call will remove them")
		}
	default:
		r.State.Records().Delete(a.ID)
	}
}

// checkSafe returns an error if stale rules send a new pod other traffic than its own, or take that. It logs lesser conflicts.
func (r *Reconciler) checkSafe(result Result, a hostport.Attachment) error {
	for _, address := range hostport.AddressesOf(a.Addresses) {
		fence, failure := result.Needed[address], result.NoFences[xtables.FamilyOf(address)]
		if fence == nil || failure == nil {
			continue
		}
		if harmful := hostport.IndexOf(a.DNATRules()).Unmatched(hostport.DNATRulesOf(fence.Stale)); len(harmful) > 0 {
			return tryAgain("the stale rules for %s, which lead to %s, can be neither removed nor fenced: %s", hostport.Brief(harmful), address, cause.Of(failure).Detail())
		}
	}
	for _, task := range result.Tasks {
		if task.Kind == RemoveEarlier && task.Err != nil {
			logging.Failure(r.Log, task.Err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
		} else if task.Kind == TearDown && task.Err == nil && len(task.Of.Installed) > 0 && task.Of.Pending == nil {
			r.Log.WithFields(logrus.Fields{"ports": hostport.Brief(task.Of.DNATRules()), "otherContainer": task.Of.ID.Container}).
				Warn("removed the rules of a dead pod: " + task.Of.Liveness.Reason)
		}
	}
	for _, s := range result.Shadows() {
		loses, other := s.Of.ID == a.ID && s.Of.Adding, s.Of
		if loses {
			other = s.By
		}
		log := r.Log.WithFields(logrus.Fields{"ports": hostport.Brief(s.DNATRules), "otherContainer": other.ID.Container})
		switch {
		case !loses && !s.By.Adding, s.Certain && s.IsStandby() && !s.IsWrong():
		case loses && s.By.isStale(*s.Ahead) && len(hostport.IndexOf(s.Ahead.DNATRules).Unmatched(s.DNATRules)) > 0:
			return tryAgain("the rules of %s for %s could not be removed from %s, and may come before those in %s",
				s.Ahead.Owner, hostport.Brief(s.DNATRules), s.Ahead.Store, s.Rules.Store)
		case loses:
			log.Warnf("other rules for these ports, in %s, may get the traffic", s.Ahead.Store)
		case s.Certain:
			log.Warn("another container has these ports too; this one is newer, and gets the traffic")
		}
	}
	return nil
}

// tryAgain is a failure with the CNI code for that.
func tryAgain(format string, values ...any) error {
	failure := cause.New(cause.StaleState, fmt.Sprintf(format, values...)).
		WithRemedy("fix what `portmap-shim doctor` gives as the teardown's cause, then run `portmap-shim repair`")
	failure.Err = types.NewError(types.ErrTryAgainLater, logging.Message(failure), "")
	return failure
}

// serveLocalhost lets the node, and nobody else, reach the pods at 127.0.0.1.
// Their other addresses work without it, so only a shortage, which passes, is an error.
func (r *Reconciler) serveLocalhost(localhost loopback.State) error {
	err := localhost.Apply(r.Node.Host)
	if err == nil || cause.Is(err, cause.ResourceExhausted) {
		return err
	}
	logging.Failure(r.Log, err).Warn("host ports cannot be served safely at 127.0.0.1, so route_localnet is left as it is")
	return nil
}

// AddWithoutPorts is the ADD of most pods. No old rule may send traffic to its addresses, and it waits for no lock.
func (r *Reconciler) AddWithoutPorts(ctx context.Context, a hostport.Attachment, sandbox pod.Sandbox) error {
	if a.Mappings = nil; r.State.Records().Get(a.ID) != nil {
		r.enqueue(a)
	}
	_, err := r.clearAddresses(xtables.WithoutWaiting(ctx), a, sandbox)
	return cmp.Or(err, r.serveLocalhost(loopback.Observe(nil)))
}

// CleanUpBeforeDelegateAdd comes before stock portmap's ADD of the attachment. That
// leaves no record, so a fence could not tell its mappings from stale ones.
func (r *Reconciler) CleanUpBeforeDelegateAdd(ctx context.Context, a hostport.Attachment, sandbox pod.Sandbox) error {
	earlierDels := r.State.Teardowns().Overlapping(a.ID)
	unlock, err := r.State.Lock(ctx, state.LockOf(a.ID))
	if err != nil {
		return err
	}
	r.State.Teardowns().Cancel(earlierDels)
	unlock()
	fences, err := r.clearAddresses(ctx, a, sandbox)
	for _, fence := range fences {
		if same := hostport.IndexOf(a.DNATRules()).Overlapping(hostport.DNATRulesOf(fence.Stale)); len(same) > 0 {
			return tryAgain("the stale rules for %s, which lead to %s, could not be removed", hostport.Brief(same), fence.Address)
		}
	}
	return err
}

// clearAddresses returns at once if no file speaks of a new pod's addresses. It returns their fences.
func (r *Reconciler) clearAddresses(ctx context.Context, a hostport.Attachment, sandbox pod.Sandbox) (fences []*hostport.Fence, err error) {
	scope := Scope{Addresses: hostport.AddressesOf(a.Addresses)}
	if r.State.Teardowns().Get(a.ID) != nil {
		scope.IDs = []hostport.ID{a.ID}
	} else if len(r.State.Records().At(scope.Addresses...))+len(teardownsAt(r.State, scope.Addresses)) == 0 {
		return nil, nil
	}
	newcomer := &Pod{ID: a.ID, Name: a.Pod, Addresses: scope.Addresses, Since: math.MaxInt64}
	if link := sandbox.Identify(scope.Addresses).Link; link != nil {
		newcomer.Peer, newcomer.Bridge = link.Peer, link.Bridge()
	}
	result := r.Sync(ctx, scope, Intent{Newcomer: newcomer, Patience: state.LeastBudget})
	for _, address := range scope.Addresses {
		if fence := result.Needed[address]; fence != nil {
			fences = append(fences, fence)
		}
	}
	return fences, r.checkSafe(result, a)
}

// Del removes the attachment's rules from every store. If it fails, the teardown
// is pending and its rules are fenced. Only a.ID's network and container are needed.
func (r *Reconciler) Del(ctx context.Context, a hostport.Attachment) error {
	file := r.enqueue(a)
	file.Value.Teardown.Request.ID = a.ID
	unlock, err := r.State.Lock(ctx, file.Lock())
	if err != nil {
		err = r.State.Teardowns().Conclude(file, err)
		r.Sync(ctx, Scope{IDs: []hostport.ID{a.ID}}, Intent{}) // for the fence
		return err
	}
	defer unlock()
	return r.tearDown(ctx, file)
}

func (r *Reconciler) enqueue(request hostport.Attachment) *state.PendingTeardown {
	return r.State.Teardowns().Enqueue(request.ID, state.Teardown{Request: request})
}

func (r *Reconciler) tearDown(ctx context.Context, file *state.PendingTeardown) error {
	if err := file.Value.CheckHere(); err != nil {
		return err
	}
	if record := r.State.Records().Get(file.Key); record != nil && record.Value.Outcome == state.Adding {
		time.Sleep(100 * time.Millisecond) // the iptables of a killed ADD dies with its parent, but not in the middle of a commit
	}
	result := r.syncOwn(ctx, Intent{Own: file.Key, Teardown: file})
	for family, err := range result.NoFences {
		if err != nil && len(result.Needed) > 0 {
			logging.Failure(r.Log, err).Warnf("the %s fence for rules that could not be removed is not up to date", family)
		}
	}
	return result.DelErr
}

// CatchUp tries the pending teardowns that are due, and that have not been tried since a call began.
func (r *Reconciler) CatchUp(ctx context.Context, began time.Time, budget time.Duration) {
	var scope Scope
	for _, file := range r.State.Teardowns().Due() {
		if retried := file.Value.Retried; retried.Before(began) || retried.After(time.Now()) {
			scope.IDs = append(scope.IDs, file.Key)
		}
	}
	if scope.IDs != nil {
		ctx, cancel := context.WithTimeout(ctx, budget)
		defer cancel()
		r.Sync(ctx, scope, Intent{Patience: budget})
	}
}

// Check succeeds if the kernel has the request's rules, in whichever store, and nothing takes their traffic. It accepts stock's.
func (r *Reconciler) Check(ctx context.Context, a hostport.Attachment) error {
	if len(a.DNATRules()) == 0 {
		return nil
	}
	record := state.Record{Request: a, Joined: pod.Uptime(), Outcome: state.Added}
	saved := r.State.Records().Get(a.ID)
	if saved != nil && saved.Err == nil {
		record.Joined, record.Age, record.Netns = saved.Value.Joined, saved.Value.Age, saved.Value.Netns
	}
	snapshot := r.Observe(ctx, Scope{IDs: []hostport.ID{a.ID}}, Intent{Own: a.ID, Record: &record})
	for _, other := range snapshot.Attachments {
		other.Busy = true // so the rules are judged where they are
		if other.Adding && saved != nil && slices.ContainsFunc(other.Installed, func(rules Installed) bool { return rules.Store == saved.Value.Store }) {
			record.Store = saved.Value.Store
		}
	}
	plan := Decide(snapshot)
	own := plan.Of(a.ID)
	fault := cmp.Or(own.Fault, own.changedConditions(saved))
	for _, s := range plan.Shadows() {
		if s.Of == own && s.Certain && (!s.IsStandby() || s.By.Fate == Remove) {
			fault = cmp.Or(fault, fmt.Sprintf("the rules of %s take the traffic to %s", s.Ahead.Owner, hostport.Brief(s.DNATRules)))
		}
	}
	if fault == "" {
		return r.serveLocalhost(loopback.Observe(plan.LocalhostLinks()))
	}
	return cmp.Or(plan.Err(), error(cause.New(cause.StaleState, fmt.Sprintf("container %s on network %s: %s", a.ID.Container, a.ID.Network, fault)).
		WithRemedy("run `portmap-shim repair`, or restart the pod")))
}

// changedConditions goes by the saved record, since the kernel has conditions only in compiled form.
func (d *Decision) changedConditions(saved *recordFile) (fault string) {
	if saved == nil || saved.Value.Outcome != state.Added || slices.ContainsFunc(d.Installed, Installed.IsStock) {
		return ""
	}
	for _, desired := range d.Desired {
		written, key := hostport.DesiredRules{Attachment: saved.Value.Request, Family: desired.Family}.Conditions()
		if wanted, _ := desired.Conditions(); !slices.Equal(written, wanted) {
			return fmt.Sprintf("its %s rules were written with %s %q", desired.Family, key, written)
		}
	}
	return ""
}

// GC removes a network's attachments that are not valid. With a nil list it
// removes those that are dead. It spares rules that do not name their network.
func (r *Reconciler) GC(ctx context.Context, network string, valid []hostport.ID) error {
	began, listed := pod.Uptime(), hostport.OwnerIndex[hostport.ID]{}
	for _, id := range valid {
		listed.Add(id, id)
	}
	isForeign := func(a *Attachment) bool { return !hostport.RuleID(a.ID.Network).Names(network) }
	isUnlisted := func(a *Attachment) bool {
		if a.isOrphan() {
			return !slices.ContainsFunc(listed.Find(a.RuleOwner), a.RuleOwner.MayBe)
		}
		isNewerThanList := a.Record != nil && a.Record.Uptime > began && a.Liveness.Life != pod.Dead
		return !slices.ContainsFunc(listed.FindFor(a.ID), a.ID.Overlaps) && !isNewerThanList
	}
	result := r.Sync(ctx, Scope{All: true}, Intent{
		Delete:   func(a *Attachment) bool { return valid != nil && !isForeign(a) && isUnlisted(a) },
		Spare:    isForeign,
		Patience: r.Node.Settings.Timeout,
	})

	failure := result.Err()
	for _, task := range result.Tasks {
		if task.Kind == TearDown && task.Err == nil {
			r.Log.WithFields(task.Of.ID.Fields()).Info("removed an attachment that is gone")
		} else if task.Kind == TearDown {
			failure = joinCauses(failure, task.Err)
		}
	}
	for _, d := range result.with(Keep) {
		if valid == nil && !d.Busy {
			r.Log.WithFields(d.ID.Fields()).WithField("reason", d.Liveness.Reason).Info("kept an attachment that is not known to be dead")
		}
	}
	return failure
}
