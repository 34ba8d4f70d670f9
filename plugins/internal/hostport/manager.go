package hostport

import (
	"context"
	"errors"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Manager changes the host ports of one node, and keeps their records in one data folder.
type Manager struct {
	// Backends are all the stores. Those that can do without a program come first.
	Backends []Backend
	State    *state.Dir
	Conn     *netfilter.Conn
	Host     mountns.Namespace
	Log      *logrus.Entry
}

func (m *Manager) backend(store Store) Backend {
	for _, backend := range m.Backends {
		if backend.Store() == store {
			return backend
		}
	}
	return nil
}

// nodeLock is held only while shared chains are missing, so that one process makes them.
type nodeLock struct {
	dir    *state.Dir
	unlock func()
}

// readForWriting reads the store for plans of one family, and leaves the lock held if they miss a shared chain or rule.
func readForWriting(ctx context.Context, l *nodeLock, backend Backend, query Query, plans ...Plan) (Ruleset, error) {
	for {
		rules, err := backend.Read(ctx, plans[0].Family, query)
		var missing []string
		for i := 0; i < len(plans) && err == nil && missing == nil; i++ {
			missing, err = rules.MissingShared(plans[i])
		}
		if missing == nil {
			l.release()
		}
		if err != nil || missing == nil || l.unlock != nil {
			return rules, err
		}
		// Read again under the lock: its last holder may have made them.
		if l.unlock, err = l.dir.Lock(ctx, state.NodeLock); err != nil {
			return nil, err
		}
	}
}

func (l *nodeLock) release() {
	if l.unlock != nil {
		l.unlock()
		l.unlock = nil
	}
}

func (m *Manager) commit(ctx context.Context, backend Backend, transaction Transaction) error {
	if m.Log.Logger.IsLevelEnabled(logrus.DebugLevel) {
		m.Log.WithFields(logrus.Fields{"store": backend.Store(), "transaction": logging.Clip(transaction.String())}).Debug("committing")
	}
	return transaction.Commit(ctx)
}

// failures tells a lost race from a real failure, which messages do not:
// iptables-legacy says only which line failed. After a lost race the next read
// gives another transaction. If the same one keeps failing, the failure is real.
type failures struct {
	last    string
	repeats int
}

func (f *failures) worthRetrying(transaction Transaction, err error) bool {
	const mostRepeats = 2
	if errors.Is(err, netfilter.ErrChanged) {
		return true
	}
	if !errors.Is(err, errNotInKernel) && !cause.Is(err, cause.Unknown, cause.TableIncompatible, cause.KernelUnsupported, cause.InvalidConfig) {
		return false
	}
	if text := transaction.String(); text != f.last && !errors.Is(err, errNotInKernel) {
		*f = failures{last: text}
		return true
	}
	f.repeats++
	return f.repeats < mostRepeats
}

// removeFrom removes the selected entries from every family of the backends. It
// tries them all whatever fails, and returns the entries that it found.
func (m *Manager) removeFrom(ctx context.Context, backends []Backend, query Query, selects func(Entry) bool) (found []Entry, err error) {
	var errs []error
	for _, backend := range backends {
		for _, family := range xtables.Families() {
			entries, _, err := m.removeIn(ctx, backend, family, query, selects)
			found = append(found, entries...)
			// Both families fail alike when the cause is a capability or the lock.
			if err != nil && (len(errs) == 0 || !cause.Is(errs[len(errs)-1], cause.Of(err).Kind)) {
				errs = append(errs, err)
			}
		}
	}
	return found, errors.Join(errs...)
}

// removeIn returns the entries that were selected, and the query's others.
func (m *Manager) removeIn(ctx context.Context, backend Backend, family xtables.Family, query Query, selects func(Entry) bool) (found, others []Entry, err error) {
	var failures failures
	for range retry.Attempts(ctx) {
		var rules Ruleset
		if rules, err = backend.Read(ctx, family, query); err != nil {
			break
		}
		var selected []Entry
		if selected, others = split(rules.Entries(), selects); selected == nil {
			break
		}
		found = selected
		var transaction Transaction
		if transaction, err = rules.Prepare(Change{Remove: selected}); err != nil {
			break
		}
		// The kernel acknowledges a removal by handle. A program's exit status proves nothing.
		if err = m.commit(ctx, backend, transaction); err == nil && selected[0].NoHandles {
			err = verifyGone(ctx, backend, family, query, selects)
		}
		if !failures.worthRetrying(transaction, err) {
			break
		}
	}
	return found, others, err
}

func verifyGone(ctx context.Context, backend Backend, family xtables.Family, query Query, selects func(Entry) bool) error {
	rules, err := backend.Read(ctx, family, query)
	if err != nil {
		return err
	}
	if left, _ := split(rules.Entries(), selects); len(ForwardsOf(left)) > 0 {
		return notApplied(backend, fmt.Sprintf("the %s rules of %s are still there", family, left[0].Owner))
	}
	return nil
}
