// Package reconcile is the only code that decides what the host ports' rules should be, and changes them.
// Observe reads the node into a Snapshot, Decide turns that into a Plan, and Sync applies the
// plan's steps until there are none. Every verb and command is one of these, on a Scope.
package reconcile

import (
	"net/netip"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Reconciler looks after the host ports of one node.
type Reconciler struct {
	Node *node.Node
	// Backends are all the stores. Those that can do without a program come first.
	Backends []hostport.Backend
	Fencer   hostport.Fencer
	State    *state.Dir
	Log      *logrus.Entry
}

// New returns the reconciler of a node.
func New(n *node.Node, dir *state.Dir) *Reconciler {
	return &Reconciler{Node: n, Backends: n.Backends(), Fencer: n.Nftables(), State: dir, Log: n.Log}
}

// Scope selects attachments. Observe widens it to all that share a container, a host port or an address with them.
type Scope struct {
	IDs       []hostport.ID
	Addresses []netip.Addr
	All       bool
}

// Intent is what the caller knows and the node cannot.
type Intent struct {
	// Own is the attachment of the call. The caller holds its lock, and only its steps may take all the time.
	Own hostport.ID
	// Record is that of its ADD, which Sync saves. Teardown stands in for the file of its DEL, which may not have been written.
	Record   *state.Record
	Teardown *state.PendingTeardown
	// Newcomer is a pod that has just got its addresses, and has no record.
	Newcomer *Pod

	// Delete selects attachments that are to go, and Spare those that must not be touched. Either may be nil.
	Delete, Spare func(*Attachment) bool
	// KeepStale leaves out the removals, which can hang.
	KeepStale bool
	// DryRun has Sync return the tasks of the first plan.
	DryRun bool
	// Patience is the time that each kind of step gets in each table, for attachments other than Own.
	Patience time.Duration
}

// Table is one family of one store.
type Table struct {
	Store  hostport.Store
	Family xtables.Family
}

// Snapshot is all that Decide goes by.
type Snapshot struct {
	Attachments []*Attachment
	// Pods are running pods that may have an attachment's address, beyond those among the attachments.
	Pods []Pod
	// Tables are in the order in which their steps are taken. Unreadable has the error of each that could not be read.
	Tables     []Table
	Unreadable map[Table]error
	Fences     map[netip.Addr]hostport.InstalledFence
	// FenceErrs says why a family's fences cannot be changed, and NftablesErr why that store cannot be used.
	FenceErrs   map[xtables.Family]error
	NftablesErr error
	// BadRecords and BadTeardowns are the files that are damaged, or in a newer format.
	BadRecords   []*recordFile
	BadTeardowns []*state.PendingTeardown
}

// Attachment is all that the node has of one: rules, a record, a pending teardown, or any mix of them.
type Attachment struct {
	// ID has the parts that are known. Without a file they are what the rules say.
	ID hostport.ID
	// RuleOwner is set if there are only rules.
	RuleOwner hostport.Owner
	// Record may be made from libcni's cache. Desired has its rules in each family.
	Record  *state.Record
	Desired []hostport.DesiredRules
	Pending *state.PendingTeardown
	// Installed are its rules in the kernel.
	Installed []Installed
	// LacksShared is true if its store lacks a shared chain or rule that it needs. Only a look at the whole node tells.
	LacksShared bool
	// Pod is as much as is known of its pod.
	Pod      Pod
	Liveness pod.Liveness
	// Absence is for an attachment with only rules: what it means that no pod was found at their address.
	Absence Absence
	// Busy is true if another process is working on it, or the caller has asked to spare it.
	Busy bool
	// Adding is true if the caller has supplied its record, as ADD and CHECK do. Deleting is true if the intent selects it.
	Adding, Deleting bool
	Attempts
}

// Attempts are what Sync has done for an attachment, and what it was refused.
type Attempts struct {
	Written map[Table]bool
	Refused map[Operation]error
}

// Installed is an attachment's rules in one table.
type Installed struct {
	hostport.InstalledRules
	// Position is lower for the rules that match first.
	Position int
	// MissingShared names the shared chains and rules that they need, and that the table lacks.
	MissingShared []string
}

// Table is where the rules are.
func (i Installed) Table() Table { return Table{i.Store, i.Family} }

// Pod is a container's interface, for the question of who has an address.
type Pod struct {
	// ID is zero for a pod that only the kernel knows of.
	ID hostport.ID
	// Name is "namespace/name".
	Name, UID string
	Addresses []netip.Addr
	// Peer and Bridge are the indexes of its veth on the node and of that one's bridge; zero for none.
	Peer, Bridge int
	// Since is the uptime from which it has had its addresses.
	Since time.Duration
}

// Absence says how much it proves that no pod has an address.
type Absence uint8

// The kinds of absence.
const (
	// Present is for an address that was found, or not looked for.
	Present Absence = iota
	// NotSeen is for one that may be on a kind of link that cannot be seen, or that is in another container.
	NotSeen
	Vacant
)

// DNATRules are those in the kernel.
func (a *Attachment) DNATRules() (dnats []hostport.DNATRule) {
	for _, rules := range a.Installed {
		dnats = append(dnats, rules.DNATRules...)
	}
	return dnats
}

// isOrphan reports whether there are only rules.
func (a *Attachment) isOrphan() bool { return a.RuleOwner != hostport.Owner{} }

// isOf reports whether the attachment is of the same container as another.
func (a *Attachment) isOf(other hostport.ID) bool {
	return a.ID.Container == other.Container || a.RuleOwner.IsContainerOf(other)
}

// key tells an attachment from the others, from one snapshot to the next.
type key struct {
	id    hostport.ID
	owner hostport.Owner
}

func (a *Attachment) key() key { return key{a.ID, a.RuleOwner} }
