package inventory

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// RunningPod returns the identity of a cached attachment's pod, if it runs and no
// DEL has come for it. The file proves nothing, since it outlives a reboot: the
// namespace at its path must have an interface with its address.
func (inv *Inventory) RunningPod(cached netconf.CachedAttachment) (identity hostport.NetnsIdentity, runs bool) {
	id := idOf(cached)
	if slices.ContainsFunc(inv.source.Dirs, func(dir *DataDir) bool { return dir.Ports.WasDeleted(id, cached.Added) }) ||
		slices.ContainsFunc(inv.Wrapped, func(t WrappedTeardown) bool { return t.Container == id.Container && t.Network == id.Network }) {
		return identity, false
	}
	// A path such as /proc/PID/ns/net, and the address, may both have gone to a later pod.
	for _, address := range cached.Addresses {
		if latest := inv.latestAt()[address.Addr()]; latest.Container != id.Container && latest.Netns == cached.Netns {
			return identity, false
		}
	}
	identity = hostport.NetnsIdentity{NodeIdentity: hostport.ThisNode(), Netns: cached.Netns}
	identity.Link = identity.FindLink(inv.source.Node.Host, cached.Result.Targets(cached.Interface))
	return identity, identity.Link != nil
}

func idOf(cached netconf.CachedAttachment) hostport.ID {
	return hostport.ID{Network: cached.Network, Container: cached.Container, Interface: cached.Interface}
}

// latestAt returns the newest cached attachment at each address.
func (inv *Inventory) latestAt() map[netip.Addr]netconf.CachedAttachment {
	if inv.latest == nil {
		inv.latest = map[netip.Addr]netconf.CachedAttachment{}
		for _, cached := range inv.source.cache() {
			for _, address := range cached.Addresses {
				if !inv.latest[address.Addr()].Added.After(cached.Added) {
					inv.latest[address.Addr()] = cached
				}
			}
		}
	}
	return inv.latest
}

// readCache adds the running pods with host ports that have no record, such as
// those that stock portmap added. Each gets the record that an ADD would have written.
func (inv *Inventory) readCache() {
	for _, cached := range inv.source.cache() {
		id := idOf(cached)
		if slices.ContainsFunc(inv.byContainer(id), func(a *AttachmentState) bool { return a.ID.Overlaps(id) }) {
			continue
		}
		request := cached.PortMapRequest()
		if request == nil {
			continue
		}
		attachment, _, err := request.Attachment(id, cached.Pod)
		if err != nil || len(attachment.Forwards()) == 0 {
			continue
		}
		if netns, runs := inv.RunningPod(cached); runs {
			record := &hostport.Record{
				Request: attachment, Netns: netns, Outcome: hostport.Added, FromCache: true,
				Time: cached.Added.UTC(), Uptime: hostport.Uptime() - time.Since(cached.Added),
			}
			inv.add(&AttachmentState{
				Observed: hostport.Observed{ID: id, Record: record}, Dir: inv.dirOf(request), Owner: ownerNamed(id, cached.Pod),
				Liveness: hostport.Liveness{Life: hostport.Alive, Reason: "the runtime has it, and its interface has its address"},
			})
		}
	}
}

// dirOf returns the data folder in which the network's DEL looks for a record.
func (inv *Inventory) dirOf(request *config.Request) *DataDir {
	settings, _ := request.Settings()
	return inv.source.Dirs[max(0, slices.IndexFunc(inv.source.Dirs, func(dir *DataDir) bool { return dir.Node.Settings.DataDir == settings.DataDir }))]
}

// chooseStores says where the rules of pods from the cache belong: where they are, or else where an ADD would put them.
func (inv *Inventory) chooseStores(ctx context.Context) {
	for _, a := range inv.Attachments {
		if a.Record == nil || !a.Record.FromCache {
			continue
		}
		if len(a.Entries) > 0 {
			a.Record.Store = a.Entries[0].Store
		} else {
			facts := node.FactsOf(a.Record.Request)
			facts.Mode = inv.source.Node.Mode(ctx)
			choice, _ := node.Choose(facts)
			a.Record.Store = cmp.Or(choice.Store, iptables.StoreOf(facts.Mode.Mode))
		}
	}
}
