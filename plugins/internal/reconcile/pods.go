package reconcile

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// podFacts finds out about pods, and remembers for the length of one Sync.
type podFacts struct {
	*Reconciler
	finder    pod.Finder
	described map[recordVersion]Attachment
	cache     *Cache
	// allRecords date the pods that have none, so that an age does not depend on the scope.
	allRecords []*recordFile
}

type recordVersion struct {
	id   hostport.ID
	time time.Time
}

// describe gives an attachment all that follows from its record. One that is alone needs no liveness, since its own call decides.
func (p *podFacts) describe(a *Attachment, isAlone bool) {
	version := recordVersion{a.ID, a.Record.Time}
	known, isKnown := p.described[version]
	if !isKnown {
		request := a.Record.Request
		known.Desired = request.Desired()
		known.Pod = Pod{ID: a.ID, Name: request.Pod, UID: request.PodUID, Addresses: hostport.AddressesOf(request.Addresses), Since: a.Record.Joined}
	}
	if !isAlone && known.Liveness == (pod.Liveness{}) {
		known.Liveness = a.Record.Netns.Liveness(p.Node.Host)
		if link := a.Record.Netns.Link; link != nil && known.Liveness.Life == pod.Alive {
			known.Pod.Peer, known.Pod.Bridge = link.Peer, link.Bridge()
			if slices.ContainsFunc(link.Lost(), func(lost netip.Addr) bool { return p.isOnBridge(lost, known.Pod.Bridge) }) {
				known.Liveness = pod.Liveness{Life: pod.Dead, Reason: "its address now belongs to another pod"}
			}
		}
	}
	p.described[version] = known
	a.Desired, a.Pod, a.Liveness = known.Desired, known.Pod, known.Liveness
}

func (p *podFacts) isOnBridge(address netip.Addr, bridge int) bool {
	return slices.ContainsFunc(p.finder.At(address), func(link pod.Link) bool { return link.Bridge() == bridge })
}

func (p *podFacts) readCache() *Cache {
	if p.cache == nil {
		p.cache = p.ReadCache()
	}
	return p.cache
}

// loadCache adds the running pods with host ports that have no record, such as those
// that stock added. Each gets the record that an ADD would have written. It reports whether there were any.
func (f *files) loadCache() (found bool) {
	cache := f.readCache()
	for _, cached := range cache.All {
		id := cached.ID()
		if !f.scope.All && f.containers.FindFor(id) == nil || f.cached[id] != nil || f.teardownOf(id) != nil || f.hasLiveRecord(id) {
			continue
		}
		request := cached.PortMapRequest()
		if request == nil {
			continue
		}
		a, _, err := request.Attachment(id, cached.Pod)
		if err != nil || len(a.Mappings) == 0 {
			continue
		}
		link := cache.Link(cached)
		if link == nil {
			continue
		}
		a.PodUID = cached.PodUID
		identity := pod.Identity{Node: pod.ThisNode(), Sandbox: pod.Sandbox{Netns: cached.Netns}, Link: link}
		joined := f.joinedAt(link)
		f.cached[id] = &state.Record{
			Request: a, Netns: identity, Time: cached.Added.UTC(), Uptime: joined, Joined: joined, Outcome: state.Added, FromCache: true,
			Age: state.Age{LastLink: link.Peer},
		}
		f.addRequest(a)
		found = true
	}
	return found
}

// hasLiveRecord is false of a dead pod's, since stock may have added its container again.
func (f *files) hasLiveRecord(id hostport.ID) bool {
	if f.saved[id] != nil || f.records[id] == nil {
		return f.saved[id] != nil
	}
	a := Attachment{ID: id, Record: &f.records[id].Value}
	f.describe(&a, false)
	return a.Liveness.Life != pod.Dead
}

// joinedAt puts a pod with no record among those that have one. The clock may have been set, but the kernel numbers veths in order.
func (p *podFacts) joinedAt(link *pod.Link) (joined time.Duration) {
	if p.allRecords == nil {
		p.allRecords = p.State.Records().List(nil)
	}
	for _, file := range p.allRecords {
		if r := file.Value; r.LastLink != 0 && r.LastLink < link.Peer && !r.Netns.IsEarlierBoot() {
			joined = max(joined, cmp.Or(r.Rank, r.Joined))
		}
	}
	return joined + time.Duration(1+link.Peer)
}

// pods says what can be known of the attachments that have only rules, and returns the running pods that have no attachment.
func (f *files) pods(attachments []*Attachment) (pods []Pod) {
	if f.Newcomer != nil {
		pods = append(pods, *f.Newcomer)
	}
	byAddress := map[netip.Addr][]*Attachment{}
	for _, a := range attachments {
		if a.isOrphan() {
			for _, rules := range a.Installed {
				if len(rules.DNATRules) > 0 {
					a.Pod.Addresses = append(a.Pod.Addresses, rules.DNATRules[0].Target.Addr())
				}
			}
		}
		for _, address := range a.Pod.Addresses {
			byAddress[address] = append(byAddress[address], a)
		}
	}
	if f.cache == nil {
		return pods
	}

	for _, cached := range f.cache.All {
		id, addresses := cached.ID(), hostport.AddressesOf(cached.Addresses)
		isContested := false
		for _, address := range addresses {
			for _, a := range byAddress[address] {
				if !a.isOf(id) {
					isContested = true
				} else if a.Record == nil || a.Pod.UID == "" {
					f.nameFrom(cached, a)
				}
			}
		}
		if !isContested {
			continue
		}
		if link := f.cache.Link(cached); link != nil {
			pods = append(pods, Pod{ID: id, Name: cached.Pod, Addresses: addresses, Peer: link.Peer, Bridge: link.Bridge(), Since: f.joinedAt(link)})
		}
	}
	for _, a := range attachments {
		if a.isOrphan() && a.Liveness.Life == pod.Unknown && a.Pod.Addresses != nil {
			a.Absence = f.absenceOf(a, attachments)
		}
	}
	return pods
}

func (p *podFacts) nameFrom(cached netconf.CachedAttachment, a *Attachment) {
	a.Pod.Name, a.Pod.UID = cached.Pod, cached.PodUID
	if a.RuleOwner.MayBe(cached.ID()) {
		a.Pod.ID = cached.ID()
		if p.cache.Link(cached) != nil {
			a.Liveness = pod.Liveness{Life: pod.Alive, Reason: "the runtime has it, and its interface exists"}
		}
	}
}

// absenceOf looks for an orphan's addresses. If its container runs on another network, only that namespace counts.
func (p *podFacts) absenceOf(orphan *Attachment, all []*Attachment) Absence {
	addresses := orphan.Pod.Addresses
	sibling := slices.IndexFunc(all, func(a *Attachment) bool { return a.Pod.Peer != 0 && orphan.isOf(a.ID) })
	isItsOwn := func(link pod.Link) bool { return sibling < 0 || link.NetnsID == all[sibling].Record.Netns.Link.NetnsID }
	switch {
	case slices.ContainsFunc(addresses, func(address netip.Addr) bool { return slices.ContainsFunc(p.finder.At(address), isItsOwn) }):
		return Present
	case slices.ContainsFunc(addresses, func(address netip.Addr) bool { return !p.finder.IsVacant(address) }):
		return NotSeen
	}
	return Vacant
}
