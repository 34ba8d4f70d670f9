package reconcile

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Plan is what becomes of each attachment, and the steps that are left to take.
type Plan struct {
	Snapshot
	// Decisions are in the order of the snapshot's attachments.
	Decisions []*Decision
	Steps     []Step
	// NeededFences are those that there should be.
	NeededFences map[netip.Addr]*hostport.Fence

	podsByAddress map[netip.Addr][]*Pod
	podsByPeer    map[int][]*Pod
}

// Decision is an attachment with its fate.
type Decision struct {
	*Attachment
	Fate Fate
	// Liveness is the attachment's, with what the other attachments show.
	Liveness pod.Liveness

	// The rest is for the fate Ensure. Age is its container's.
	state.Age
	// isNew is true if it is being added, or its container's age is that of the ADD that is running.
	isNew bool
	// Store is where its rules belong, and Moved why that is not the one in its record.
	Store hostport.Store
	Moved error
	// Fault says what is missing or wrong.
	Fault string
	// WriteErr is why its rules cannot be put right.
	WriteErr error
}

// Kind is what a step does.
type Kind uint8

// The kinds of step.
const (
	WriteRules Kind = iota
	RemoveRules
	ChangeFences
)

// Operation is a kind of step in one table.
type Operation struct {
	Kind Kind
	Table
}

// Step is one transaction.
type Step struct {
	Operation
	// Parts can be applied without those that follow them.
	Parts []Part
	Raise []hostport.Fence
	Lift  []netip.Addr
}

// Part is one attachment's share of a step.
type Part struct {
	*Decision
	hostport.Change
	// Why is the reason for a write.
	Why string
}

func newPlan(s Snapshot) *Plan {
	p := &Plan{Snapshot: s, podsByAddress: map[netip.Addr][]*Pod{}, podsByPeer: map[int][]*Pod{}}
	index := func(running *Pod) {
		for _, address := range running.Addresses {
			p.podsByAddress[address] = append(p.podsByAddress[address], running)
		}
		if running.Peer != 0 {
			p.podsByPeer[running.Peer] = append(p.podsByPeer[running.Peer], running)
		}
	}
	for _, a := range s.Attachments {
		p.Decisions = append(p.Decisions, &Decision{Attachment: a})
		if a.Adding || a.Record != nil && a.Pending == nil && a.Liveness.Life == pod.Alive {
			index(&a.Pod)
		}
	}
	for i := range s.Pods {
		index(&s.Pods[i])
	}
	return p
}

func (p *Pod) String() string {
	if p.ID.Container == "" {
		return "another pod"
	}
	return hostport.Describe(p.Name, p.ID.Container)
}

func (p *Plan) with(fate Fate) []*Decision {
	return slices.DeleteFunc(slices.Clone(p.Decisions), func(d *Decision) bool { return d.Fate != fate })
}

// Of returns the decision about an attachment that has a record or a teardown; nil if there is none.
func (p *Plan) Of(id hostport.ID) *Decision {
	for _, d := range p.Decisions {
		if d.ID == id && !d.isOrphan() {
			return d
		}
	}
	return nil
}

// Err is the first failure to read a table.
func (p *Plan) Err() (err error) {
	for _, table := range p.Tables {
		err = cmp.Or(err, p.Unreadable[table])
	}
	return err
}

// RemoveErr says why an attachment may still have stale rules. A table that cannot be read is not empty.
func (p *Plan) RemoveErr(d *Decision) (err error) {
	for _, table := range p.Tables {
		if d.Fate == Remove {
			err = joinCauses(err, p.Unreadable[table])
		}
		err = joinCauses(err, d.Refused[Operation{RemoveRules, table}])
	}
	return err
}

// joinCauses keeps one error of each cause: both families fail alike when it is a capability or a lock.
func joinCauses(err, another error) error {
	if another == nil || err != nil && cause.Is(err, cause.Of(another).Kind) {
		return err
	}
	return errors.Join(err, another)
}

func (a *Attachment) desiredIn(family xtables.Family) *hostport.DesiredRules {
	for i := range a.Desired {
		if a.Desired[i].Family == family {
			return &a.Desired[i]
		}
	}
	return nil
}

func (a *Attachment) installedIn(table Table) []Installed {
	return slices.DeleteFunc(slices.Clone(a.Installed), func(rules Installed) bool { return rules.Table() != table })
}
