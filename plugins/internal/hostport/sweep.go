package hostport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Remove takes away the holding's rules and files. It returns state.ErrBusy if
// the attachment has changed since the survey, or is changing.
func (h *Holding) Remove(ctx context.Context) error {
	m := h.manager
	if h.Pending != nil {
		return m.teardowns().Finish(ctx, h.Pending)
	}
	unlock, err := h.claim()
	if err != nil {
		return err
	}
	defer unlock()
	if h.Record != nil {
		return m.tearDown(ctx, h.ID, &Teardown{Request: h.Record.Request})
	}
	removed, err := m.removeFrom(ctx, m.Backends, Query{Owner: h.Owner}, h.selects)
	m.purgeFlows(nil, removed)
	return err
}

// claim takes the attachment's lock, if no ADD or DEL has come since the survey.
func (h *Holding) claim() (unlock func(), err error) {
	unlock, ok := h.manager.State.TryLock(h.ID.Lock())
	if !ok {
		return nil, state.ErrBusy
	}
	if !h.isCurrent() {
		unlock()
		return nil, state.ErrBusy
	}
	return unlock, nil
}

func (h *Holding) isCurrent() bool {
	if h.Record == nil {
		return !slices.ContainsFunc(h.manager.Records(), func(r Record) bool { return h.Entries[0].belongsTo(r.Request) })
	}
	now := h.manager.record(h.ID)
	return now != nil && now.Time.Equal(h.Record.Time)
}

// evictionLimit is the most that an ADD spends on one dead rival.
const evictionLimit = 2 * time.Second

// evict removes an entry's owner if that is dead.
func (m *Manager) evict(ctx context.Context, entry Entry) error {
	var s Survey
	s.readState(m)
	h := s.holdingOf(entry, m)
	if h.Verdict.Life == Dead {
		ctx, cancel := context.WithTimeout(ctx, evictionLimit)
		defer cancel()
		return h.Remove(ctx)
	}
	// A teardown that this very call finished has left neither rules nor files.
	left, err := m.readAll(ctx, []Backend{m.backend(entry.Store)}, Query{Owner: entry.Owner})
	if !slices.ContainsFunc(left, h.selects) {
		return err
	}
	return cause.New(cause.StaleState, fmt.Sprintf("%s is not known to be dead: %s", entry.Owner, h.Verdict.Reason)).
		WithRemedy(fmt.Sprintf("if it is, run `portmap-shim repair --remove %s`", entry.Owner.Container))
}

// GC removes the network's attachments that are not valid. With a nil list it
// removes those that are dead. It spares rules that do not name their network.
func (m *Manager) GC(ctx context.Context, network string, valid []ID) error {
	began := uptime()
	survey := Inspect(ctx, m)
	failures := []error{survey.Err}
	for _, h := range survey.Holdings {
		if !RuleID(h.ID.Network).Names(network) {
			continue
		}
		log := m.Log.WithFields(h.ID.Fields())
		switch listed := slices.ContainsFunc(valid, h.mayBe); {
		case h.Pending != nil:
		case valid == nil && h.Verdict.Life == Unknown:
			log.WithField("reason", h.Verdict.Reason).Info("kept an attachment that cannot be judged")
			continue
		case valid == nil && h.Verdict.Life == Alive, listed:
			continue
		case h.Record != nil && h.Record.Uptime > began && h.Verdict.Life != Dead:
			continue // the list is older than this ADD
		}
		switch err := h.Remove(ctx); {
		case err == nil:
			log.Info("removed an attachment that is gone")
		case !errors.Is(err, state.ErrBusy):
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

func (h *Holding) mayBe(id ID) bool {
	if h.Record != nil {
		return h.ID.Overlaps(id)
	}
	return h.Owner.MayBe(id)
}
