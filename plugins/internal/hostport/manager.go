package hostport

import (
	"context"
	"errors"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Manager looks after the host ports of one node and one data folder.
type Manager struct {
	// Backends are all the stores. Those that can do without a program come first.
	Backends []Backend
	// Choose picks the store for an ADD. After a failure there it is asked once
	// more, and returns another or an error.
	Choose func(ctx context.Context, a Attachment, failure *Failure) (Store, error)
	State  *state.Store
	Conn   *netfilter.Conn
	Host   mountns.Namespace
	Log    *logrus.Entry
}

// Failure is why a store would not take an attachment's rules.
type Failure struct {
	Store Store
	Err   error
}

// Outcome is how far an ADD came.
type Outcome string

// A record that stays at Adding is that of an ADD that was killed.
const (
	Adding Outcome = "adding"
	Added  Outcome = "added"
)

// Record is what an ADD leaves for list, doctor and repair.
type Record struct {
	Request Attachment    `json:"request"`
	Sandbox NetnsIdentity `json:"sandbox"`
	Time    time.Time     `json:"time"`
	// Uptime puts the ADDs of one boot in order, which a clock that is set cannot.
	Uptime  time.Duration `json:"uptime"`
	Outcome Outcome       `json:"outcome"`
	Store   Store         `json:"store,omitempty"`
	// Guarded is the interface whose loopback guard the pod needs. It is empty if
	// it needs none, or if the kernel could not make one.
	Guarded string `json:"guarded,omitempty"`
}

func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel that Go runs on has this clock
	return time.Duration(now.Nano())
}

func (m *Manager) records() state.Folder[Record] { return state.In[Record](m.State, "records") }

// Records returns those that can be read.
func (m *Manager) Records() (records []Record) {
	for _, file := range m.records().List(nil) {
		if file.Value.Request.ID = file.Key; file.Err == nil {
			records = append(records, file.Value)
		}
	}
	return records
}

// record returns nil if there is none that can be read.
func (m *Manager) record(id ID) *Record {
	file := m.records().Get(id)
	if file == nil || file.Err != nil {
		return nil
	}
	file.Value.Request.ID = id
	return &file.Value
}

// change reads a store, has draft make a transaction from that, and commits it.
// A nil transaction ends it.
//
// Messages do not tell a lost race from a real failure: iptables-legacy says only
// which line failed. The kernel does. If the store has changed in a way that
// matters, the next draft differs, and if it keeps coming out the same, the
// failure is real.
func (m *Manager) change(ctx context.Context, backend Backend, family xtables.Family, query Query,
	draft func(Ruleset) (Transaction, error),
) (err error) {
	const mostRepeats = 2
	var failed string
	repeats := 0
	for range retry.Attempts(ctx) {
		rules, readErr := backend.Read(ctx, family, query)
		if readErr != nil {
			return readErr
		}
		transaction, draftErr := draft(rules)
		if errors.Is(draftErr, errReadAgain) {
			return m.change(ctx, backend, family, query, draft)
		}
		if transaction == nil || draftErr != nil {
			return draftErr
		}
		err = m.commit(ctx, backend, transaction)
		if !cause.Is(err, cause.Unknown, cause.TableIncompatible, cause.KernelUnsupported, cause.InvalidConfig) {
			return err
		}
		if text := transaction.String(); text != failed {
			failed, repeats = text, 0
		} else if repeats++; repeats == mostRepeats {
			break
		}
	}
	return err
}

// errReadAgain from a draft asks for a fresh read, with no pause.
var errReadAgain = errors.New("read again")

func (m *Manager) commit(ctx context.Context, backend Backend, transaction Transaction) error {
	if m.Log.Logger.IsLevelEnabled(logrus.DebugLevel) {
		m.Log.WithFields(logrus.Fields{"store": backend.Store(), "transaction": logging.Clip(transaction.String())}).Debug("committing")
	}
	return transaction.Commit(ctx)
}

// removeFrom takes the selected entries out of every family of the backends,
// tries them all whatever fails, and returns the entries that it found.
func (m *Manager) removeFrom(ctx context.Context, backends []Backend, query Query, selects func(Entry) bool) (found []Entry, err error) {
	var failures []error
	for _, backend := range backends {
		for _, family := range xtables.Families() {
			entries, err := m.removeIn(ctx, backend, family, query, selects)
			found = append(found, entries...)
			// Both families fail alike when the cause is a capability or the lock.
			if err != nil && (len(failures) == 0 || !cause.Is(failures[len(failures)-1], cause.Of(err).Kind)) {
				failures = append(failures, err)
			}
		}
	}
	return found, errors.Join(failures...)
}

func (m *Manager) removeIn(ctx context.Context, backend Backend, family xtables.Family, query Query, selects func(Entry) bool) (found []Entry, err error) {
	err = m.change(ctx, backend, family, query, func(rules Ruleset) (Transaction, error) {
		var selected []Entry
		for _, entry := range rules.Entries() {
			if selects(entry) {
				selected = append(selected, entry)
			}
		}
		if selected == nil {
			return nil, nil
		}
		found = selected
		return rules.Apply(Change{Remove: selected})
	})
	return found, err
}

// readAll reads every family of the backends, and goes on after a failure.
func (m *Manager) readAll(ctx context.Context, backends []Backend, query Query) (entries []Entry, err error) {
	for _, backend := range backends {
		for _, family := range xtables.Families() {
			if rules, failure := backend.Read(ctx, family, query); failure == nil {
				entries = append(entries, rules.Entries()...)
			} else if err == nil {
				err = failure
			}
		}
	}
	return entries, err
}

func (m *Manager) backend(store Store) Backend {
	for _, backend := range m.Backends {
		if backend.Store() == store {
			return backend
		}
	}
	return nil
}
