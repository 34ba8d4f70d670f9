package hostport

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// AddWithoutPorts is the ADD of most pods. Other pods' failures must not slow it,
// but no old rule may send traffic to its address.
func (m *Manager) AddWithoutPorts(ctx context.Context, a Attachment) error {
	began := time.Now()
	a.Mappings = nil
	if len(m.RecordsOf(a.ID)) > 0 {
		m.Teardowns().Enqueue(a.ID, Teardown{Request: a})
	}
	hurried, cancel := context.WithTimeout(xtables.WithoutWaiting(ctx), leastBudget)
	defer cancel()
	for _, file := range m.Teardowns().Overlapping(a.ID) {
		_ = m.finishNow(hurried, file) // it logs, and the file keeps the cause
	}
	m.clearAddresses(hurried, a.ID, AddressesOf(a.Addresses), began)
	return m.fenceAddresses(ctx, a, AddressesOf(a.Addresses), nil)
}

// MakeWayFor comes before another plugin's ADD of the attachment. That leaves no
// record, so a fence could not tell its mappings from stale ones.
func (m *Manager) MakeWayFor(ctx context.Context, a Attachment) error {
	began, earlierDels := time.Now(), m.Teardowns().Overlapping(a.ID)
	unlock, err := m.State.Lock(ctx, a.ID.Lock())
	if err != nil {
		return err
	}
	m.cancelEarlierDels(a.ID, earlierDels)
	unlock()
	hurried, cancel := context.WithTimeout(ctx, IdleBudget)
	defer cancel()
	m.clearAddresses(hurried, a.ID, AddressesOf(a.Addresses), began)
	for address, fence := range m.wantedFences(ctx, AddressesOf(a.Addresses), a) {
		if len(fence.Wanted) > 0 {
			return tryAgain(cause.New(cause.StaleState, fmt.Sprintf("the stale rules for %s, which lead to %s, could not be removed", Brief(fence.Wanted), address)))
		}
	}
	return m.fenceAddresses(ctx, a, AddressesOf(a.Addresses), nil)
}

// removeOrFenceStaleRules sees to it that a pod whose rules are written gets its own traffic,
// and no other pod's. Stuck are the rules in other stores that could not be removed.
func (m *Manager) removeOrFenceStaleRules(ctx context.Context, store Store, a Attachment, stuck []Entry, began time.Time) error {
	var ahead []Forward
	addresses := AddressesOf(a.Addresses)
	for _, entry := range stuck {
		for _, stale := range staleRulesOf(entry.Forwards) {
			addresses = append(addresses, stale.Address)
		}
		contested := unwanted(IndexOf(a.Forwards()).Overlapping(entry.Forwards), a.Forwards())
		if ahead = append(ahead, contested...); len(contested) > 0 && store != Nftables {
			return tryAgain(cause.New(cause.StaleState, fmt.Sprintf("the rules of %s for %s could not be removed from %s, and may come before those in %s",
				entry.Owner, Brief(contested), entry.Store, store)))
		}
	}
	budget := BudgetSince(began)
	hurried, cancel := context.WithTimeout(ctx, budget)
	defer cancel()
	if stuck != nil || m.hasPast(a) {
		m.clearAddresses(hurried, a.ID, AddressesOf(a.Addresses), began)
		if err := m.fenceAddresses(ctx, a, addresses, ahead); err != nil {
			return err
		}
	}
	m.Teardowns().CatchUp(hurried, budget)
	return nil
}

// hasPast is false if no other file and no fence names the attachment's addresses, as in most ADDs.
func (m *Manager) hasPast(a Attachment) bool {
	addresses := AddressesOf(a.Addresses)
	return slices.ContainsFunc(m.everyDataDir(), func(dir *Manager) bool {
		return dir.records().OthersAt(a.ID, addresses...) || dir.Teardowns().OthersAt(ID{}, append(addresses, netip.Addr{})...)
	}) || slices.ContainsFunc(addresses, m.isFenced)
}

// clearAddresses tries the teardowns of the addresses' earlier owners, but for those
// that were tried since a time. An owner that never got its DEL gets one now.
func (m *Manager) clearAddresses(ctx context.Context, newOwner ID, addresses []netip.Addr, since time.Time) {
	for _, dir := range m.everyDataDir() {
		for _, file := range dir.records().At(addresses...) {
			if file.Err == nil && file.Container != newOwner.Container && !file.Value.Netns.IsElsewhere() && file.Value.Netns.Liveness(m.Host).Life != Alive {
				dir.enqueueMissedDel(ctx, file.Key, &file.Value)
			}
		}
		for _, file := range dir.Teardowns().At(addresses...) {
			if retried := file.Value.Retried; ctx.Err() == nil && (retried.Before(since) || retried.After(time.Now())) {
				_ = dir.finishNow(ctx, file) // it logs, and the file keeps the cause
			}
		}
		// These may be for any address. Most are DELs that are running right now.
		for _, file := range dir.Teardowns().At(netip.Addr{}) {
			if ctx.Err() == nil {
				_ = dir.Teardowns().Finish(ctx, file)
			}
		}
	}
}

// enqueueMissedDel stands in for a DEL that never came, unless the attachment has been added again.
func (m *Manager) enqueueMissedDel(ctx context.Context, id ID, record *Record) {
	if unlock, err := m.State.Lock(ctx, id.Lock()); err == nil {
		defer unlock()
	}
	if m.Unchanged(Observed{ID: id, Record: record}) && !m.Deleting(id) {
		// With no mappings it spares rules that stock has since written for the container at another address.
		request := record.Request
		request.Mappings = nil
		m.Teardowns().Enqueue(id, Teardown{Request: request})
	}
}

// finishNow is Finish that waits for another process's attempt. It returns nil if the teardown is no longer pending.
func (m *Manager) finishNow(ctx context.Context, file *PendingTeardown) error {
	for {
		err := m.Teardowns().Finish(ctx, file)
		if !errors.Is(err, state.ErrBusy) {
			return err
		}
		unlock, err := m.State.Lock(ctx, file.Lock())
		if err != nil {
			return err
		}
		unlock()
		if file = m.Teardowns().Get(file.Key); file == nil {
			return nil
		}
	}
}

// fenceAddresses fences the stale rules to the addresses. Where it cannot, those must
// go that lead to the attachment, or are among the forwards that may be ahead of its own.
func (m *Manager) fenceAddresses(ctx context.Context, a Attachment, addresses []netip.Addr, ahead []Forward) error {
	// A fence whose teardown an earlier release has finished could only stop a mapping.
	if len(m.wantedFences(ctx, addresses, a)) == 0 && (len(a.Mappings) == 0 || !slices.ContainsFunc(addresses, m.isFenced)) {
		return nil
	}
	_, failure := m.updateFences(ctx, addresses, a)
	if failure == nil {
		return nil
	}
	harmful := func() (forwards []Forward) {
		for _, fence := range m.wantedFences(ctx, addresses, a) {
			if !a.has(fence.Address) {
				fence.Stale = IndexOf(ahead).Overlapping(fence.Stale)
			}
			forwards = append(forwards, unwanted(fence.Stale, a.Forwards())...)
		}
		return forwards
	}
	if len(harmful()) > 0 {
		patient, cancel := context.WithTimeout(ctx, mostBudget)
		defer cancel()
		m.clearAddresses(patient, a.ID, addresses, time.Now())
	}
	if left := harmful(); len(left) > 0 {
		return tryAgain(cause.New(cause.StaleState, fmt.Sprintf("the stale rules for %s, which lead to %s, can be neither removed nor fenced: %s",
			Brief(left), left[0].Target.Addr(), cause.Of(failure).Detail())))
	}
	logging.Failure(m.Log, failure).Warn("the fence for rules that could not be removed is not up to date")
	return nil
}

// tryAgain gives a failure the CNI code for that.
func tryAgain(failure *cause.Error) error {
	failure = failure.WithRemedy("fix what `portmap-shim doctor` gives as the teardown's cause, then run `portmap-shim repair`")
	failure.Err = types.NewError(types.ErrTryAgainLater, logging.Message(failure), "")
	return failure
}
