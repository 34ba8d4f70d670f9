package reconcile

import (
	"cmp"
	"context"
	"math"
	"sync"
	"time"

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

// Add makes the node forward the attachment's ports, in place of any that it had. It tries the
// given store first, and returns the one that has the rules. If it fails, it leaves no new rule.
func (r *Reconciler) Add(ctx context.Context, store hostport.Store, a hostport.Attachment, sandbox pod.Sandbox) (hostport.Store, error) {
	localhost := sync.OnceValue(func() loopback.State { return loopback.Observe(localhostLinks(a.Desired())) })
	go localhost() // while the rules are written
	identity := sandbox.Identify(hostport.AddressesOf(a.Addresses))

	// This ADD cancels only the DELs that came before it.
	earlierDels := r.State.Teardowns().Overlapping(a.ID)
	unlock, err := r.State.Lock(ctx, state.LockOf(a.ID))
	if err != nil {
		return store, err
	}
	defer unlock()

	earlier, now := r.State.Records().Get(a.ID), pod.Uptime()
	record := state.Record{
		Request: a, Netns: identity, Store: store, Outcome: state.Adding,
		Time: time.Now().UTC(), Uptime: now, Joined: now, Age: state.Age{LastLink: pod.LastLink()},
	}
	if earlier != nil && earlier.Err == nil && len(earlierDels) == 0 && earlier.Value.Netns.IsSame(identity) {
		record.Joined, record.Rank = earlier.Value.Joined, now // a repeated ADD makes its container the newest
	}

	result := r.syncOwn(ctx, Intent{Own: a.ID, Record: &record}) // it saves the record before the first write
	own := result.Of(a.ID)
	if err = own.WriteErr; err == nil {
		r.logConflicts(result)
		err = cmp.Or(result.checkSafe(a), r.serveLocalhost(localhost()))
	}
	if err != nil {
		r.undo(ctx, a, earlier, result)
		return own.Store, err
	}
	if len(earlierDels) > 0 {
		r.State.Teardowns().Cancel(earlierDels)
		r.syncOwn(ctx, Intent{Own: a.ID}) // until now another call could take the new rules for stale, and fence them
	}
	return own.Store, nil
}

// undo puts back what there was before a failed ADD.
func (r *Reconciler) undo(ctx context.Context, a hostport.Attachment, earlier *recordFile, failed Result) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	switch {
	case earlier != nil && earlier.Err == nil:
		if failed.Wrote {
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

// clearAddresses returns the fences of a new pod's addresses. For a pod with no ports it reads the kernel only if a file speaks of them.
func (r *Reconciler) clearAddresses(ctx context.Context, a hostport.Attachment, sandbox pod.Sandbox) (fences []*hostport.Fence, err error) {
	scope := Scope{Addresses: hostport.AddressesOf(a.Addresses)}
	if r.State.Teardowns().Get(a.ID) != nil {
		scope.IDs = []hostport.ID{a.ID}
	} else if len(a.Mappings) == 0 && len(r.State.Records().At(scope.Addresses...))+len(teardownsAt(r.State, scope.Addresses)) == 0 {
		return nil, nil
	}
	newcomer := &Pod{ID: a.ID, Name: a.Pod, Addresses: scope.Addresses, Since: math.MaxInt64}
	if link := sandbox.Identify(scope.Addresses).Link; link != nil {
		newcomer.Peer, newcomer.Bridge = link.Peer, link.Bridge()
	}
	result := r.Sync(ctx, scope, Intent{Newcomer: newcomer, Patience: state.LeastBudget})
	r.logConflicts(result)
	for _, address := range scope.Addresses {
		if fence := result.NeededFences[address]; fence != nil {
			fences = append(fences, fence)
		}
	}
	return fences, result.checkSafe(a)
}
