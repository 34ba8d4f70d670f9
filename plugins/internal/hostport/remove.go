package hostport

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Teardown is a DEL, as it is kept while it is pending.
type Teardown struct {
	// Request is as much as the DEL said, which may be nothing.
	Request Attachment `json:"request"`
	// Targets are the addresses to which its rules were seen to send traffic.
	Targets []netip.Addr `json:"targets,omitempty"`
}

// concerns reports whether the teardown's rules may have to do with the
// attachment's addresses or ports.
func (t Teardown) concerns(a Attachment) bool {
	ports := a.Mappings.ports()
	return slices.ContainsFunc(t.Targets, a.has) ||
		slices.ContainsFunc(t.Request.Addresses, func(p netip.Prefix) bool { return a.has(p.Addr()) }) ||
		slices.ContainsFunc(t.Request.Mappings, func(m Mapping) bool { return ports.Has(Port{m.Protocol, m.HostPort}) })
}

// PendingTeardown is the file of a DEL that is not finished.
type PendingTeardown = PendingFile[Teardown]

// Teardowns are the DELs that are not finished.
func (m *Manager) Teardowns() Queue[Teardown] {
	return Queue[Teardown]{Folder: state.In[Pending[Teardown]](m.State, "pending"), Do: m.tearDown}
}

// Del removes the attachment's rules from every store. If it fails, the teardown
// is pending. Only a.ID's network and container are needed.
func (m *Manager) Del(ctx context.Context, a Attachment) error {
	teardown := Teardown{Request: a}
	if len(a.Addresses) == 0 {
		// If this call is killed, its file must tell the address's next owner to finish it.
		for _, record := range m.records().Overlapping(a.ID) {
			for _, address := range record.Value.Request.Addresses {
				teardown.Targets = append(teardown.Targets, address.Addr())
			}
		}
	}
	if err := m.Teardowns().Run(ctx, a.ID, teardown); err != nil {
		return err
	}
	if len(a.Mappings) == 0 {
		ctx = xtables.WithoutWaiting(ctx)
	}
	m.CatchUp(ctx)
	return nil
}

// RemoveRules is Del for a caller that keeps the teardown pending by itself.
func (m *Manager) RemoveRules(ctx context.Context, id ID) error {
	unlock, err := m.State.Lock(ctx, id.Lock())
	if err != nil {
		return err
	}
	defer unlock()
	return m.tearDown(ctx, id, &Teardown{})
}

// CatchUp finishes pending teardowns, on a small time budget.
func (m *Manager) CatchUp(ctx context.Context) { m.Teardowns().CatchUp(ctx) }

// tearDown is called with the attachment's lock held.
func (m *Manager) tearDown(ctx context.Context, id ID, t *Teardown) error {
	a := t.Request
	a.ID = id
	files := m.records().Overlapping(id)
	var records []*Record
	for _, file := range files {
		records = append(records, &file.Value)
	}
	awaitKilledAdd(records)

	removed, err := m.removeFrom(ctx, m.Backends, Query{ID: id}, a.owns)
	if err != nil {
		for _, f := range ForwardsOf(removed) {
			if !slices.Contains(t.Targets, f.Target.Addr()) {
				t.Targets = append(t.Targets, f.Target.Addr())
			}
		}
	}
	m.purgeFlows(nil, append(removed, entriesOf(records)...))
	if err == nil {
		for _, file := range files {
			m.records().Delete(file.Key)
		}
	}
	return err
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
