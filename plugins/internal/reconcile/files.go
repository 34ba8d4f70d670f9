package reconcile

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

type recordFile = state.File[state.Record]

// files are the records and teardowns of a scope. Each that is added widens it by its container, ports and addresses.
type files struct {
	*observer
	records      map[hostport.ID]*recordFile
	teardowns    map[hostport.ID]*state.PendingTeardown
	badRecords   []*recordFile
	badTeardowns []*state.PendingTeardown
	// cached are the records of pods that only libcni's cache knows of.
	cached map[hostport.ID]*state.Record

	containers hostport.OwnerIndex[bool]
	ports      hostport.PortSet
	addresses  []netip.Addr
	isAddress  map[netip.Addr]bool
	// loaded are the paths of the files that were read, and searched the number of addresses that were looked up.
	loaded   map[string]bool
	searched int
}

func (o *observer) newFiles() *files {
	f := &files{
		observer: o, records: map[hostport.ID]*recordFile{}, teardowns: map[hostport.ID]*state.PendingTeardown{},
		cached: map[hostport.ID]*state.Record{}, containers: hostport.OwnerIndex[bool]{}, isAddress: map[netip.Addr]bool{}, loaded: map[string]bool{},
	}
	for _, id := range o.scope.IDs {
		f.containers.Add(id, true)
	}
	f.addAddresses(o.scope.Addresses...)
	for _, record := range o.saved {
		f.addRequest(record.Request)
	}
	if o.Teardown != nil {
		f.addTeardown(o.Teardown)
	}
	return f
}

func (f *files) addAddresses(addresses ...netip.Addr) {
	for _, address := range addresses {
		if !f.isAddress[address] {
			f.isAddress[address], f.addresses = true, append(f.addresses, address)
		}
	}
}

func (f *files) addRequest(request hostport.Attachment) {
	f.containers.Add(request.ID, true)
	f.addAddresses(hostport.AddressesOf(request.Addresses)...)
	for _, m := range request.Mappings {
		f.ports.Add(hostport.Port{Protocol: m.Protocol, Number: m.HostPort})
	}
}

func (f *files) addRules(found Installed) {
	f.containers.AddOwner(found.Owner, true)
	for _, dnat := range found.DNATRules {
		f.ports.Add(dnat.Port)
		f.addAddresses(dnat.Target.Addr())
	}
}

func (f *files) addTeardown(file *state.PendingTeardown) {
	f.teardowns[file.Key] = cmp.Or(f.teardowns[file.Key], file)
	f.addRequest(file.Value.Teardown.Request)
	f.addAddresses(file.Value.Teardown.Targets...)
}

func (f *files) add(records []*recordFile, teardowns []*state.PendingTeardown) {
	for _, file := range records {
		switch {
		case f.loaded[file.Path]:
		case file.Err != nil:
			f.badRecords = append(f.badRecords, file)
		default:
			f.records[file.Key] = file
			f.addRequest(file.Value.Request)
		}
		f.loaded[file.Path] = true
	}
	for _, file := range teardowns {
		switch {
		case f.loaded[file.Path]:
		case !file.Usable():
			f.badTeardowns = append(f.badTeardowns, file)
		default:
			f.addTeardown(file)
		}
		f.loaded[file.Path] = true
	}
}

// loadAddresses includes the damaged records, which may be for any address.
func (f *files) loadAddresses() {
	addresses := f.addresses[f.searched:]
	f.searched = len(f.addresses)
	f.add(f.State.Records().At(append([]netip.Addr{{}}, addresses...)...), teardownsAt(f.State, addresses))
}

// teardownsAt includes those that may be for any address, unless their DEL is running right now.
func teardownsAt(dir *state.Dir, addresses []netip.Addr) []*state.PendingTeardown {
	queue := dir.Teardowns()
	return slices.DeleteFunc(queue.At(append(slices.Clone(addresses), netip.Addr{})...), func(file *state.PendingTeardown) bool {
		return file.Value.Teardown.Addresses() == nil && !queue.IsWaiting(file)
	})
}

// load reads the files that the scope has come to include, and reports whether there were any.
func (f *files) load() (found bool) {
	before := len(f.loaded)
	if f.scope.All && before > 0 {
		return false
	}
	isWanted := func(id hostport.ID) bool { return f.scope.All || f.containers.FindFor(id) != nil }
	f.add(
		f.State.Records().List(func(id hostport.ID) bool { return f.records[id] == nil && isWanted(id) }),
		f.State.Teardowns().List(func(id hostport.ID) bool { return f.teardowns[id] == nil && isWanted(id) }),
	)
	if !f.scope.All {
		f.loadAddresses()
	}
	return len(f.loaded) > before
}

// areOnlyOf is false if a record cannot be read, since that may be anybody's.
func (f *files) areOnlyOf(id hostport.ID) bool {
	isOther := func(other hostport.ID) bool { return other != id }
	ids := slices.AppendSeq(slices.Collect(maps.Keys(f.records)), maps.Keys(f.teardowns))
	return f.badRecords == nil && !slices.ContainsFunc(ids, isOther)
}

func (f *files) reaches(found Installed) bool {
	return f.scope.All || f.containers.Find(found.Owner) != nil || slices.ContainsFunc(found.DNATRules, func(dnat hostport.DNATRule) bool {
		return f.ports.Has(dnat.Port) || f.isAddress[dnat.Target.Addr()]
	})
}

func (f *files) hasOrphans(all []Installed) bool {
	attachments := f.attachments()
	return slices.ContainsFunc(all, func(rules Installed) bool {
		return attachments.ownerOf(rules).isOrphan()
	})
}

// attachmentSet finds the attachment that rules belong to.
type attachmentSet struct {
	all     []*Attachment
	byOwner hostport.OwnerIndex[*Attachment]
	finder  *pod.Finder
}

// attachments returns one for each record and teardown, oldest first.
func (f *files) attachments() *attachmentSet {
	records := maps.Clone(f.saved)
	for id, file := range f.records {
		records[id] = cmp.Or(records[id], &file.Value)
	}
	maps.Copy(records, f.cached)
	set := &attachmentSet{byOwner: hostport.OwnerIndex[*Attachment]{}, finder: &f.finder}
	for id, record := range records {
		a := &Attachment{ID: id, Record: record, Pending: f.teardownOf(id)}
		f.describe(a, !f.isWide)
		set.all = append(set.all, a)
	}
	for id, file := range f.teardowns {
		if request := file.Value.Teardown.Request; records[id] == nil {
			set.all = append(set.all, &Attachment{ID: id, Pending: file, Pod: Pod{ID: id, Name: request.Pod, UID: request.PodUID}})
		}
	}
	slices.SortFunc(set.all, func(a, b *Attachment) int {
		return cmp.Or(cmp.Compare(a.Pod.Since, b.Pod.Since), cmp.Compare(a.ID.Container, b.ID.Container),
			cmp.Compare(a.ID.Network, b.ID.Network), cmp.Compare(b.ID.Interface, a.ID.Interface))
	})
	for _, a := range set.all {
		set.byOwner.Add(a.ID, a)
	}
	return set
}

func (f *files) teardownOf(id hostport.ID) *state.PendingTeardown {
	return cmp.Or(f.teardowns[id], f.teardowns[hostport.ID{Network: id.Network, Container: id.Container}])
}

// ownerOf makes an attachment for rules that have none. A record says more than a teardown, so it goes first.
func (set *attachmentSet) ownerOf(found Installed) *Attachment {
	candidates := set.byOwner.Find(found.Owner)
	for _, owns := range []func(*Attachment, Installed) bool{set.ownsByRecord, ownsByTeardown, ownsAsOrphan} {
		for _, a := range candidates {
			if owns(a, found) {
				return a
			}
		}
	}
	a := &Attachment{ID: found.Owner.ID(), RuleOwner: found.Owner, Liveness: pod.Liveness{Reason: "there is no record of it"}}
	a.Pod.ID = a.ID
	set.all = append(set.all, a)
	set.byOwner.AddOwner(found.Owner, a)
	return a
}

// ownsByRecord leaves out the rules that stock has written for the container since its pod died.
func (set *attachmentSet) ownsByRecord(a *Attachment, found Installed) bool {
	if a.Record == nil || !a.Record.Request.Owns(found.InstalledRules) {
		return false
	}
	mayBeLater := a.Liveness.Life == pod.Dead && a.Pending == nil && found.IsStock() && len(found.DNATRules) > 0
	return !mayBeLater || set.finder.At(found.DNATRules[0].Target.Addr()) == nil
}

// ownsByTeardown takes stock's rules in a family of which the DEL says nothing, as stock's DEL does.
func ownsByTeardown(a *Attachment, found Installed) bool {
	if a.Pending == nil {
		return false
	}
	request := a.Pending.Value.Teardown.Request
	if request.ID = a.ID; !slices.Contains(request.Families(), found.Family) {
		request.Addresses = nil
	}
	return request.Owns(found.InstalledRules)
}

func ownsAsOrphan(a *Attachment, found Installed) bool { return a.RuleOwner == found.Owner }
