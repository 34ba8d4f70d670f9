package hostport

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Teardown is a DEL, as it is kept while it is pending.
type Teardown struct {
	// Request is as much as the DEL said, which may be nothing.
	Request Attachment `json:"request"`
	// Targets are the addresses to which its rules were seen to send traffic.
	Targets []netip.Addr `json:"targets,omitempty"`
	// Stale are the rules that the last attempt left.
	Stale []StaleRules `json:"stale,omitempty"`
}

// Addresses are those that the teardown's rules may lead to.
func (t Teardown) Addresses() []netip.Addr {
	return append(AddressesOf(t.Request.Addresses), t.Targets...)
}

func (t *Teardown) addTarget(address netip.Addr) {
	if !slices.Contains(t.Targets, address) {
		t.Targets = append(t.Targets, address)
	}
}

// AddressesOf drops the prefixes' lengths.
func AddressesOf(prefixes []netip.Prefix) (addresses []netip.Addr) {
	for _, prefix := range prefixes {
		addresses = append(addresses, prefix.Addr())
	}
	return addresses
}

// PendingTeardown is the file of a DEL that is not finished.
type PendingTeardown = PendingFile[Teardown]

// Teardowns are the DELs that are not finished.
func (m *Manager) Teardowns() Queue[Teardown] {
	folder := state.In[Pending[Teardown]](m.State, "pending").IndexedBy(func(p Pending[Teardown]) []netip.Addr {
		if addresses := p.Teardown.Addresses(); addresses != nil || p.Attempts > 0 {
			return addresses
		}
		return []netip.Addr{{}} // nobody has looked yet where its rules lead
	})
	return Queue[Teardown]{Folder: folder, Do: m.tearDown, After: func(ctx context.Context, t Teardown, err error) { m.fenceAfter(ctx, t.Addresses(), err) }}
}

// Del removes the attachment's rules from every store. If it fails, the teardown
// is pending and its rules are fenced. Only a.ID's network and container are needed.
func (m *Manager) Del(ctx context.Context, a Attachment) error {
	began := time.Now()
	if err := m.Teardowns().Run(ctx, a.ID, Teardown{Request: a}); err != nil {
		return err
	}
	if len(a.Mappings) == 0 {
		ctx = xtables.WithoutWaiting(ctx)
	}
	m.Teardowns().CatchUp(ctx, BudgetSince(began))
	return nil
}

// CatchUp finishes pending teardowns in a call that no pod waits for.
func (m *Manager) CatchUp(ctx context.Context) { m.Teardowns().CatchUp(ctx, IdleBudget) }

// FinishAll tries pending teardowns again, with one read and one transaction for
// each store and family. It returns an outcome for each.
func (m *Manager) FinishAll(ctx context.Context, files []*PendingTeardown) []error {
	var addresses []netip.Addr
	errs := m.Teardowns().finishTogether(files, func(attempts []*attempt[Teardown]) {
		m.tearDownApart(ctx, attempts)
		for _, a := range attempts {
			addresses = append(addresses, a.Teardown.Addresses()...)
		}
	})
	m.fenceAfter(ctx, addresses, errors.Join(errs...))
	return errs
}

// tearDownApart halves a transaction that was refused, so that one pod's odd rule keeps no other's in place.
func (m *Manager) tearDownApart(ctx context.Context, attempts []*attempt[Teardown]) {
	m.tearDownAll(ctx, attempts)
	refused := slices.DeleteFunc(slices.Clone(attempts), func(a *attempt[Teardown]) bool { return a.err == nil || !cause.Is(a.err, cause.Unknown) })
	if len(refused) > 1 {
		for half := range slices.Chunk(refused, (len(refused)+1)/2) {
			if ctx.Err() == nil {
				m.tearDownApart(ctx, half)
			}
		}
	}
}

func (m *Manager) tearDown(ctx context.Context, id ID, t *Teardown) error {
	a := &attempt[Teardown]{id: id, Pending: Pending[Teardown]{Teardown: *t}}
	m.tearDownAll(ctx, []*attempt[Teardown]{a})
	*t = a.Teardown
	return a.err
}

// removal is what an attempt finds.
type removal struct {
	*attempt[Teardown]
	// left are the rules that may still be there.
	left []Forward
	// blind is true if a store could not be read.
	blind bool
}

// owns takes stock's rules in a family of which the DEL says nothing, as stock's DEL does.
func (r *removal) owns(entry Entry) bool {
	a := r.Teardown.Request
	if a.ID = r.id; !slices.Contains(a.Families(), entry.Family) {
		a.Addresses = nil
	}
	return a.owns(entry)
}

func (r *removal) fail(err error) {
	// Both families fail alike when the cause is a capability or the lock.
	if r.err == nil || !cause.Is(r.err, cause.Of(err).Kind) {
		r.err = errors.Join(r.err, err)
	}
}

// tearDownAll is called with the attachments' locks held. It tries every store, whatever fails.
func (m *Manager) tearDownAll(ctx context.Context, attempts []*attempt[Teardown]) {
	var removals []*removal
	var byOwner OwnerIndex[*removal]
	var records []*Record
	for _, a := range attempts {
		r := &removal{attempt: a}
		removals, a.err = append(removals, r), nil
		byOwner.Add(Observed{ID: a.id}, r)
		for _, file := range m.RecordsOf(a.id) {
			records = append(records, &file.Value)
			for _, address := range file.Value.addresses() {
				a.Teardown.addTarget(address)
			}
		}
	}
	awaitKilledAdd(records)

	ownersOf := func(entry Entry) []*removal {
		return slices.DeleteFunc(slices.Clone(byOwner.Find(entry.Owner)), func(r *removal) bool { return !r.owns(entry) })
	}
	query, gone := Query{ID: attempts[0].id, All: len(attempts) > 1}, entriesOf(records)
	for _, backend := range m.Backends {
		for _, family := range xtables.Families() {
			found, _, err := m.removeIn(ctx, backend, family, query, func(entry Entry) bool { return len(ownersOf(entry)) > 0 })
			if gone = append(gone, found...); err == nil {
				continue
			}
			for _, entry := range found {
				for _, r := range ownersOf(entry) {
					r.left = append(r.left, entry.Forwards...)
					r.fail(err)
				}
			}
			for i := 0; found == nil && i < len(removals); i++ {
				removals[i].blind = true
				removals[i].fail(err)
			}
		}
	}
	for _, r := range removals {
		// Flows outlive the rules that an earlier attempt, or anything else, took away.
		for _, f := range staleForwardsIn(r.Teardown.Stale) {
			gone = append(gone, Entry{Family: xtables.FamilyOf(f.Target.Addr()), Forwards: []Forward{f}})
		}
		m.concludeRemoval(r)
	}
	m.purgeFlows(nil, gone)
}

func (m *Manager) concludeRemoval(r *removal) {
	if r.blind {
		r.left = append(r.left, m.staleForwards(r.id, r.Teardown)...)
	}
	r.Teardown.Stale = staleRulesOf(r.left)
	for _, stale := range r.Teardown.Stale {
		r.Teardown.addTarget(stale.Address)
	}
	// Another data folder's record has no pending teardown beside it, so repair would restore it.
	for _, dir := range m.everyDataDir() {
		if r.err == nil || dir != m {
			dir.forget(r.id)
		}
	}
}

// staleForwards goes by the request and the records until an attempt has seen the rules.
func (m *Manager) staleForwards(id ID, t Teardown) []Forward {
	if t.Stale != nil {
		return staleForwardsIn(t.Stale)
	}
	forwards := t.Request.Forwards()
	for _, file := range m.RecordsOf(id) {
		forwards = slices.Concat(forwards, file.Value.Request.Forwards(), staleForwardsIn(file.Value.Strays))
	}
	return staleForwardsIn(staleRulesOf(forwards))
}

// awaitKilledAdd gives the iptables of a killed ADD time to end. It dies with its
// parent, but not in the middle of a commit.
func awaitKilledAdd(records []*Record) {
	if slices.ContainsFunc(records, func(r *Record) bool { return r.Outcome == Adding }) {
		time.Sleep(100 * time.Millisecond)
	}
}

// entriesOf returns the entries that records stand for. Flows outlive the rules
// that a firewall reload, or a killed DEL, took away.
func entriesOf(records []*Record) (entries []Entry) {
	for _, record := range records {
		for _, plan := range record.Request.Plans() {
			entries = append(entries, Entry{Family: plan.Family, Forwards: plan.Forwards})
		}
	}
	return entries
}
