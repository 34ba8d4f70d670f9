package reconcile

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Observe reads the node. It changes nothing, and takes no lock.
func (r *Reconciler) Observe(ctx context.Context, scope Scope, in Intent) Snapshot {
	return r.newObserver(scope, in).snapshot(ctx)
}

// observer takes one snapshot after another, and reads again only what may have changed.
//
// Most calls find their attachment alone with its ports and addresses, so the first look is narrow: it
// asks the stores for just those rules. If it finds anything else, a wide look reads all rules and follows the connections.
type observer struct {
	podFacts
	Intent
	scope  Scope
	isWide bool
	// began is the uptime before the tables were read.
	began time.Duration

	tables map[Table]*tableView
	// files are kept by a narrow look, whose caller has their lock.
	files *files
	// saved stand in for the records that this Sync has written, since that may have failed.
	saved     map[hostport.ID]*state.Record
	attempts  map[key]Attempts
	fenceErrs map[xtables.Family]error
}

type tableView struct {
	hostport.Ruleset
	err error
}

func (r *Reconciler) newObserver(scope Scope, in Intent) *observer {
	o := &observer{
		Intent: in, scope: scope, isWide: in.Record == nil && in.Teardown == nil,
		saved: map[hostport.ID]*state.Record{}, attempts: map[key]Attempts{}, fenceErrs: map[xtables.Family]error{},
		podFacts: podFacts{Reconciler: r, described: map[recordVersion]Attachment{}},
	}
	if in.Record != nil {
		o.saved[in.Own] = in.Record
	}
	o.forget()
	return o
}

// forget has the next snapshot read every table again.
func (o *observer) forget() { o.began, o.tables = pod.Uptime(), map[Table]*tableView{} }

func (o *observer) widen() {
	o.isWide = true
	o.forget()
}

func (o *observer) snapshot(ctx context.Context) Snapshot {
	if !o.isWide {
		if s, isAlone := o.lookNarrowly(ctx); isAlone {
			return s
		}
		o.widen()
	}
	return o.lookWidely(ctx)
}

func (o *observer) lookNarrowly(ctx context.Context) (s Snapshot, isAlone bool) {
	query := hostport.Query{ID: o.Own, Records: map[hostport.ID]int{}}
	if o.files == nil {
		records := o.State.Records().List(func(id hostport.ID) bool {
			query.Records[hostport.ID{Network: id.Network, Container: id.Container}]++
			return id.Container == o.Own.Container
		})
		o.files = o.newFiles()
		o.files.add(records, o.State.Teardowns().Of(o.Own.Container))
		o.files.loadAddresses()
		if !o.files.areOnlyOf(o.Own) || slices.ContainsFunc(o.files.addresses, o.hasFence) {
			return s, false
		}
		if o.Record != nil {
			query.Addresses = o.files.addresses
		}
	}
	query.Ports = &o.files.ports
	var all []Installed
	for _, table := range o.allTables() {
		query.UpToID = o.attempts[key{id: o.Own}].Written[table]
		all = append(all, o.read(ctx, table, query)...)
	}
	s = o.join(ctx, o.files, slices.DeleteFunc(all, func(rules Installed) bool { return !o.files.reaches(rules) }))
	isElsewhere := func(f hostport.DNATRule) bool { return !o.files.isAddress[f.Target.Addr()] }
	return s, len(s.Attachments) == 1 && !slices.ContainsFunc(s.Attachments[0].DNATRules(), isElsewhere)
}

func (o *observer) lookWidely(ctx context.Context) Snapshot {
	if o.scope.All {
		o.readCache() // before the kernel, since a runtime caches an ADD after it has ended
	}
	var all, taken []Installed
	for _, table := range o.allTables() {
		all = append(all, o.read(ctx, table, hostport.Query{All: true})...)
	}
	// The files come after the rules, because ADD saves its record first.
	f := o.newFiles()
	for more := true; more; {
		more = f.load()
		all = slices.DeleteFunc(all, func(rules Installed) bool {
			if !f.reaches(rules) {
				return false
			}
			f.addRules(rules)
			taken, more = append(taken, rules), true
			return true
		})
		if !more && (o.scope.All || f.hasOrphans(taken)) {
			more = f.loadCache()
		}
	}

	o.scope.Addresses = f.addresses // a fence must still be seen when its rules have gone
	s := o.join(ctx, f, taken)
	s.Fences = map[netip.Addr]hostport.InstalledFence{}
	for _, family := range xtables.Families() {
		fences, err := o.Fencer.ReadFences(ctx, family)
		maps.DeleteFunc(fences, func(address netip.Addr, _ hostport.InstalledFence) bool { return !o.scope.All && !f.isAddress[address] })
		maps.Copy(s.Fences, fences)
		s.FenceErrs[family] = joinCauses(s.FenceErrs[family], err)
	}
	return s
}

// hasFence is false if it cannot be known.
func (o *observer) hasFence(address netip.Addr) bool {
	has, _ := o.Fencer.HasFence(address)
	return has
}

func (r *Reconciler) allTables() (tables []Table) {
	for _, backend := range r.Backends {
		for _, family := range xtables.Families() {
			tables = append(tables, Table{backend.Store(), family})
		}
	}
	return tables
}

func (o *observer) read(ctx context.Context, table Table, query hostport.Query) (all []Installed) {
	const mostTries = 10
	view := o.tables[table]
	if view == nil {
		view = &tableView{}
		o.tables[table] = view
		o.finder = pod.Finder{} // that no pod has an address must be newer than the rules that it condemns
		backend := o.Backends[slices.IndexFunc(o.Backends, func(b hostport.Backend) bool { return b.Store() == table.Store })]
		for try := range retry.Attempts(ctx) {
			if view.Ruleset, view.err = backend.Read(ctx, table.Family, query); try == mostTries || !errors.Is(view.err, netfilter.ErrChanged) {
				break
			}
		}
	}
	if view.err == nil {
		for position, found := range view.Installed() {
			all = append(all, Installed{InstalledRules: found, Position: position})
		}
	}
	return all
}

// join gives each rule to its attachment, and each attachment its facts.
func (o *observer) join(ctx context.Context, f *files, all []Installed) Snapshot {
	s := Snapshot{
		Tables: o.allTables(), Unreadable: map[Table]error{}, FenceErrs: maps.Clone(o.fenceErrs), NftablesErr: o.Fencer.KernelSupport(),
		BadRecords: f.badRecords, BadTeardowns: f.badTeardowns,
	}
	attachments := f.attachments()
	for _, rules := range all {
		a := attachments.ownerOf(rules)
		a.Installed = append(a.Installed, rules)
	}
	s.Attachments, s.Pods = attachments.all, f.pods(attachments.all)

	for table, view := range o.tables {
		s.Unreadable[table] = view.err
	}
	for _, a := range s.Attachments {
		key := a.key()
		if _, known := o.attempts[key]; !known {
			o.attempts[key] = Attempts{Written: map[Table]bool{}, Refused: map[Operation]error{}}
		}
		a.Attempts = o.attempts[key]
		a.Adding = o.Record != nil && a.ID == o.Own && !a.isOrphan()
		a.Deleting = o.Delete != nil && o.Delete(a)
		a.Busy = !a.Adding && o.isChanging(f, a) || o.Spare != nil && o.Spare(a)
		if a.Adding {
			a.Pod.Since = math.MaxInt64
		}
		if a.Record != nil && (a.Adding || a.Pending == nil) {
			o.compareWithRecord(ctx, a, f.records[a.ID], s.Unreadable)
		}
	}
	return s
}

// compareWithRecord finds the shared rules that a pod lacks, and doubts a record that the kernel cannot bear out.
func (o *observer) compareWithRecord(ctx context.Context, a *Attachment, saved *recordFile, unreadable map[Table]error) {
	if a.Record.Store == "" {
		a.Record.Store = o.storeFor(ctx, a, saved)
	}
	for i, rules := range a.Installed {
		if rules.Unrecorded && !a.Record.FromCache {
			a.Liveness = pod.Liveness{Reason: "its last ADD could not write its record"}
		}
		if desired := a.desiredIn(rules.Family); desired != nil {
			missing, err := o.tables[rules.Table()].MissingShared(*desired)
			a.Installed[i].MissingShared, unreadable[rules.Table()] = missing, cmp.Or(unreadable[rules.Table()], err)
		}
	}
	for _, desired := range a.Desired {
		table := Table{a.Record.Store, desired.Family}
		if unreadable[table] != nil && a.Liveness.Life == pod.Alive {
			a.Liveness = pod.Liveness{Reason: "its store cannot be read"}
		}
		a.LacksShared = a.LacksShared || o.scope.All && o.lacksShared(table, desired)
	}
}

// storeFor is for a record that names none: where its rules are, or else where an ADD would put them.
// Of several stores it takes the one in the attachment's file.
func (o *observer) storeFor(ctx context.Context, a *Attachment, saved *recordFile) hostport.Store {
	for _, rules := range a.Installed {
		if saved != nil && rules.Store == saved.Value.Store {
			return rules.Store
		}
	}
	if len(a.Installed) > 0 {
		return a.Installed[0].Store
	}
	facts := node.FactsOf(a.Record.Request)
	facts.Mode = o.Node.Mode(ctx)
	choice, _ := node.Choose(facts)
	return cmp.Or(choice.Store, iptables.StoreOf(facts.Mode.Mode))
}

func (o *observer) lacksShared(table Table, desired hostport.DesiredRules) bool {
	view := o.tables[table]
	if view == nil || view.err != nil {
		return false
	}
	missing, _ := view.MissingShared(desired) // a write would meet the error too
	return missing != nil
}

// isChanging reports whether another call has the attachment's lock, or had it while the node was read.
func (o *observer) isChanging(f *files, a *Attachment) bool {
	if o.State.Busy(state.LockOf(a.ID)) {
		return true
	}
	file := f.records[a.ID]
	if file == nil || o.saved[a.ID] != nil {
		return false
	}
	looksWrong := len(a.Installed) == 0 || file.Value.Outcome == state.Adding
	endedSince := o.began < file.Value.Uptime && file.Value.Uptime < pod.Uptime() && !file.Value.Netns.IsEarlierBoot()
	return endedSince || o.isWide && looksWrong && !o.State.Records().IsCurrent(file)
}
