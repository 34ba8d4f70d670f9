package hostport

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// undoLimit is the time that a failed ADD gets, beyond its own, to remove what it wrote.
const undoLimit = 500 * time.Millisecond

// written is what an ADD did and found in the kernel.
type written struct {
	// replaced were the attachment's own entries, and conflicts are other entries that may have its ports.
	replaced, conflicts []Entry
	// strays are its own entries in other stores that could not be removed.
	strays []Entry
	// effective are the plans with every forward that the store has for their ports, winners first.
	effective []Plan
	// siblings are the container's other entries that a plan went behind.
	siblings []Entry
	// tried is true once a transaction was sent, and changed once one was committed.
	tried, changed bool
	// link is the pod's interface, if it was found.
	link *PodLink
	// arrived are the attachment's addresses that no earlier ADD of it had.
	arrived []netip.Addr
}

// Add makes a store forward the attachment's ports, in place of any that it had,
// and ahead of any other pod's. It succeeds only once it has read the rules back.
// If it fails, it leaves no new rule.
func (m *Manager) Add(ctx context.Context, store Store, a Attachment, netns NetnsIdentity) error {
	began, plans := time.Now(), a.Plans()
	w, err := m.addUnderLock(ctx, m.backend(store), a, plans, netns)
	if err != nil {
		return err
	}
	if m.moveSiblings(ctx, store, plans, w.conflicts) {
		// In one store, this attachment can be given its place among them.
		var again *written
		if again, err = m.addUnderLock(ctx, m.backend(store), a, plans, netns); err == nil {
			again.replaced, again.arrived = append(again.replaced, w.replaced...), w.arrived
			w = again
		}
	}
	if err == nil {
		stuck := m.resolveConflicts(ctx, store, plans, w.link, w.conflicts)
		err = m.removeOrFenceStaleRules(ctx, store, a, append(stuck, w.strays...), began)
	}
	if err != nil {
		if unlock, busy := m.State.Lock(ctx, a.ID.Lock()); busy == nil {
			defer unlock()
			m.undo(ctx, m.backend(store), a, nil, w)
		} else {
			m.undoLater(a, busy)
		}
		return err
	}
	m.purgeFlows(w.effective, w.replaced, w.arrived...)
	return nil
}

func (m *Manager) addUnderLock(ctx context.Context, backend Backend, a Attachment, plans []Plan, netns NetnsIdentity) (*written, error) {
	// The pod's interface and the route to it are looked up while the rules are written.
	w, localhostLinks := &written{}, []string(nil)
	var lookUp sync.WaitGroup
	defer lookUp.Wait()
	lookUp.Go(func() { w.link, localhostLinks = netns.FindLink(mountns.Here(), a.Addresses), LocalhostLinks(plans) })

	// This ADD cancels only the DELs that came before it.
	earlierDels := m.Teardowns().Overlapping(a.ID)
	unlock, err := m.State.Lock(ctx, a.ID.Lock())
	if err != nil {
		return nil, err
	}
	defer unlock()

	// The record comes first, so that the rules of a killed ADD have an owner.
	earlier := m.record(a.ID)
	record := newRecord(a, netns, earlier)
	unrecorded := m.records().Put(a.ID, record) != nil
	w.arrived = slices.DeleteFunc(AddressesOf(a.Addresses), func(address netip.Addr) bool { return earlier != nil && earlier.Request.has(address) })

	for _, plan := range plans {
		plan.Unrecorded = unrecorded
		if err = m.write(ctx, backend, plan, &record, w); err != nil {
			break
		}
	}
	if lookUp.Wait(); err == nil {
		err = m.ServeOnLocalhost(localhostLinks)
	}
	if err != nil {
		m.undo(ctx, backend, a, earlier, w)
		return nil, err
	}

	m.cancelEarlierDels(a.ID, earlierDels)
	record.Outcome, record.Store, record.Netns.Link = Added, backend.Store(), w.link
	if len(w.siblings) == len(plans) {
		if sibling := m.recordOwning(w.siblings[0]); sibling != nil {
			record.Rank = sibling.rank()
		}
	}
	_ = m.records().Put(a.ID, record) // it logs
	if m.cleanOtherStores(ctx, backend.Store(), a, earlierDels, w); w.strays != nil {
		record.Strays = staleRulesOf(ForwardsOf(w.strays))
		_ = m.records().Put(a.ID, record) // it logs
	}
	return w, nil
}

// write puts one family's rules in place: read, plan, commit, read back.
func (m *Manager) write(ctx context.Context, backend Backend, plan Plan, record *Record, w *written) (err error) {
	query := Query{ID: plan.ID, Ports: plan.Mappings.ports()}
	nodeLock := nodeLock{dir: m.State}
	defer nodeLock.release()
	var failures failures
	for range retry.Attempts(ctx) {
		var rules Ruleset
		if rules, err = readForWriting(ctx, &nodeLock, backend, query, plan); err != nil {
			return err
		}
		own, others := split(rules.Entries(), plan.owns)
		w.replaced = append(w.replaced, own...)

		insertion := m.place(plan, record, rules.Entries())
		var transaction Transaction
		if transaction, err = rules.Prepare(Change{Remove: own, Insert: []Insertion{insertion}}); err != nil {
			return err
		}
		w.tried = true
		if err = m.commit(ctx, backend, transaction); err == nil {
			w.changed = true
			nodeLock.release()
			if err = readBack(ctx, backend, query, insertion, w); err == nil {
				w.conflicts = append(w.conflicts, others...)
			}
		}
		if !failures.worthRetrying(transaction, err) {
			break
		}
	}
	return err
}

// readBack returns an error unless the kernel has the rules, in their place.
func readBack(ctx context.Context, backend Backend, query Query, insertion Insertion, w *written) error {
	plan := insertion.Plan
	query.UpToID = true
	rules, err := backend.Read(ctx, plan.Family, query)
	if err != nil {
		return err
	}
	own, others := split(rules.Entries(), plan.owns)
	if err := plan.verify(backend, rules, own); err != nil {
		return err
	}
	if insertion.Behind != nil {
		// iptables inserts by number, and another pod's ADD or DEL may have moved the sibling.
		if !standsNextTo(rules.Entries(), plan, insertion.Behind.Owner) {
			return cause.Wrap(cause.LockTimeout, netfilter.ErrChanged)
		}
		w.siblings = append(w.siblings, *insertion.Behind)
	}
	if len(others) > 0 {
		plan.Forwards = effectiveForwards(rules.Entries(), []Plan{plan})
	}
	w.effective = append(w.effective, plan)
	return nil
}

// undo removes what a failed ADD wrote. An earlier ADD's rules and record stay if they were not touched.
func (m *Manager) undo(ctx context.Context, backend Backend, a Attachment, earlier *Record, w *written) {
	// A command that was killed at the deadline may have committed all the same.
	if w.changed || w.tried && len(w.replaced) == 0 {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
		defer cancel()
		if _, err := m.removeFrom(ctx, []Backend{backend}, Query{ID: a.ID}, a.owns); err != nil {
			m.undoLater(a, err)
		}
	}
	if earlier != nil && !w.changed {
		_ = m.records().Put(a.ID, *earlier) // it logs
	} else {
		m.records().Delete(a.ID)
	}
}

func (m *Manager) undoLater(a Attachment, why error) {
	m.Teardowns().Enqueue(a.ID, Teardown{Request: a})
	logging.Failure(m.Log, why).Warn("the rules of a failed ADD could not be removed; a later call will remove them")
}
