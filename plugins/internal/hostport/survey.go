package hostport

import (
	"cmp"
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Holding is all that the node has of one attachment: rules, a record, a pending
// teardown, or any mix of them.
type Holding struct {
	// ID has the parts that are known, and labels for those that only rules give.
	ID ID
	// Owner is set if there are only rules.
	Owner   Owner
	Entries []Entry
	Record  *Record
	Pending *state.File[state.Pending[Teardown]]
	Verdict Liveness

	// manager is the one whose data folder has the record or the teardown.
	manager *Manager
}

// Pod is the pod's name, if that is known.
func (h *Holding) Pod() string { return h.request().Pod }

func (h *Holding) request() (a Attachment) {
	if h.Record != nil {
		a = h.Record.Request
	} else if h.Pending != nil {
		a = h.Pending.Value.Teardown.Request
	}
	a.ID = h.ID
	return a
}

// Forwards are those in the kernel.
func (h *Holding) Forwards() []Forward { return forwardsOf(h.Entries) }

// Name is the container's ID, or what the rules have in its place.
func (h *Holding) Name() string { return cmp.Or(h.ID.Container, h.Owner.Hash) }

// NamesContainer reports whether the holding is that container's.
func (h *Holding) NamesContainer(container string) bool {
	return RuleID(h.Name()).Names(container) || h.Owner.MayBe(ID{Network: h.ID.Network, Container: container})
}

// Survey is the node's host ports at one moment.
type Survey struct {
	// Holdings have those with a record first, oldest first.
	Holdings []*Holding
	// Unreadable are the state files that are damaged, or in a newer format.
	Unreadable []Unreadable
	// Err is the first failure to read a store. The survey lacks that store.
	Err error

	// ranked are all entries, each store's in the order in which they match.
	ranked []rankedEntry
	// still sees the kernel as the survey did.
	still *Manager
}

type rankedEntry struct {
	Entry
	holding *Holding
}

// Unreadable is a state file that this release cannot use.
type Unreadable struct {
	Path string
	Err  error
	// Discard removes the file, unless it is a newer release's or is in use.
	Discard func()
}

// Inspect surveys the kernel, and the data folder of each manager.
func Inspect(ctx context.Context, managers ...*Manager) *Survey {
	// Rules come first: a record is written before them and removed after them, so
	// whatever runs meanwhile, rules that are still there are seen with their record.
	still := managers[0].freeze()
	entries, err := still.readAll(ctx, still.Backends, Query{All: true})
	s := &Survey{Err: err, still: still}
	for _, m := range managers {
		s.readState(m)
	}
	slices.SortStableFunc(s.Holdings, func(a, b *Holding) int {
		if a.Record == nil || b.Record == nil {
			return boolToInt(a.Record == nil) - boolToInt(b.Record == nil)
		}
		return cmp.Compare(a.Record.Uptime, b.Record.Uptime)
	})
	for _, entry := range entries {
		h := s.holdingOf(entry, managers[0])
		h.Entries = append(h.Entries, entry)
		s.ranked = append(s.ranked, rankedEntry{entry, h})
	}
	return s
}

func boolToInt(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (s *Survey) readState(m *Manager) {
	for _, file := range m.records().List(nil) {
		if file.Err != nil {
			s.Unreadable = append(s.Unreadable, Unreadable{file.Path, file.Err, func() { discard(m, m.records(), file) }})
			continue
		}
		file.Value.Request.ID = file.Key
		s.Holdings = append(s.Holdings, &Holding{ID: file.Key, Record: &file.Value, Verdict: file.Value.Sandbox.Judge(m.Host), manager: m})
	}
	for _, mark := range m.teardowns().Waiting() {
		if !mark.Usable() {
			s.Unreadable = append(s.Unreadable, Unreadable{mark.Path, mark.Err, func() { discard(m, m.teardowns().Folder, mark) }})
			continue
		}
		i := slices.IndexFunc(s.Holdings, func(h *Holding) bool { return h.Pending == nil && h.manager == m && h.ID.Overlaps(mark.Key) })
		if i < 0 {
			i, s.Holdings = len(s.Holdings), append(s.Holdings, &Holding{ID: mark.Key, manager: m})
		}
		s.Holdings[i].Pending, s.Holdings[i].Verdict = mark, Liveness{Life: Dead, Reason: "its teardown is pending"}
	}
}

func discard[T any](m *Manager, folder state.Folder[T], file *state.File[T]) {
	if unlock, ok := m.State.TryLock(file.Lock()); ok {
		defer unlock()
		if now := folder.Get(file.Key); now == nil || now.Err != nil {
			folder.Discard(file)
		}
	}
}

func (s *Survey) holdingOf(entry Entry, fallback *Manager) *Holding {
	for _, h := range s.Holdings {
		if h.selects(entry) {
			return h
		}
	}
	owner := entry.Owner
	h := &Holding{
		ID:    ID{Network: string(owner.Network), Container: string(owner.Container), Interface: string(owner.Interface)},
		Owner: owner, Verdict: Liveness{Reason: "there is no record of it"}, manager: fallback,
	}
	s.Holdings = append(s.Holdings, h)
	return h
}

func (h *Holding) selects(entry Entry) bool {
	if h.Owner != (Owner{}) {
		return entry.Owner == h.Owner
	}
	return entry.belongsTo(h.request())
}

// Missing returns the forwards that a live pod should have and no rule carries out.
func (h *Holding) Missing() (missing []Forward) {
	if h.Verdict.Life != Alive || h.Record.Outcome != Added {
		return nil
	}
	have := indexOf(h.Forwards())
	for _, plan := range h.Record.Request.Plans() {
		for _, f := range plan.Forwards {
			if !slices.ContainsFunc(have[f.Port], func(found Forward) bool {
				return found.HostIP == f.HostIP && found.Target.Addr() == f.Target.Addr()
			}) {
				missing = append(missing, f)
			}
		}
	}
	return missing
}
