package reconcile

import (
	"net/netip"
	"os"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Cache is the ADDs that the node's runtimes have cached. A file there proves nothing, since it outlives its pod.
type Cache struct {
	All []netconf.CachedAttachment

	r      *Reconciler
	finder pod.Finder
	latest map[netip.Addr]netconf.CachedAttachment
	links  map[hostport.ID]*pod.Link
}

// ReadCache reads libcni's caches.
func (r *Reconciler) ReadCache() *Cache {
	c := &Cache{All: netconf.ReadCache(r.Node.Host), r: r, latest: map[netip.Addr]netconf.CachedAttachment{}, links: map[hostport.ID]*pod.Link{}}
	for _, cached := range c.All {
		for _, address := range cached.Addresses {
			if !c.latest[address.Addr()].Added.After(cached.Added) {
				c.latest[address.Addr()] = cached
			}
		}
	}
	return c
}

// Link returns the interface of a cached attachment's pod, if that runs and no DEL has come for it.
func (c *Cache) Link(cached netconf.CachedAttachment) *pod.Link {
	id := cached.ID()
	// The note goes when the file does.
	if c.r.isNotedAsDeleted(id, cached.Added) || !netconf.CachedAt(c.r.Node.Host, id).Equal(cached.Added) {
		return nil
	}
	if _, isKnown := c.links[id]; !isKnown {
		c.links[id] = c.find(cached)
	}
	return c.links[id]
}

func (c *Cache) find(cached netconf.CachedAttachment) *pod.Link {
	addresses := hostport.AddressesOf(cached.Result.Targets(cached.Interface))
	if addresses == nil {
		return nil
	}
	sandbox, latest := pod.Sandbox{Netns: cached.Netns, Links: cached.Result.NodeLinks()}, c.latest[addresses[0]]
	// A path such as /proc/PID/ns/net, and the address, may both have gone to a later pod.
	isLatest := latest.Container == cached.Container
	if !isLatest && latest.Netns == cached.Netns {
		sandbox.Netns = ""
	}
	link := sandbox.FindLink(c.r.Node.Host, addresses)
	if link != nil || !isLatest || sandbox.Links != nil || !c.isMountPoint(cached.Netns) {
		return link
	}
	if found := c.finder.At(addresses[0]); found != nil {
		link = new(found[0])
		link.Addresses = addresses
	}
	return link
}

// isMountPoint reports whether the host has the empty file that a runtime in another mount namespace mounts a pod's namespace on.
func (c *Cache) isMountPoint(path string) bool {
	return c.r.Node.Host.Do(func() error {
		if _, err := os.Stat(path); err != nil || pod.IsNamespace(path) {
			return os.ErrNotExist
		}
		return nil
	}) == nil
}

// isNotedAsDeleted reports whether a DEL has come since the runtime cached the attachment at that time.
func (r *Reconciler) isNotedAsDeleted(id hostport.ID, cached time.Time) bool {
	note := r.State.Deleted().Get(id)
	return note != nil && note.Value.Equal(cached)
}

// NoteDeleted keeps a pod from being restored out of the cache. It drops some notes that are no longer needed.
func (r *Reconciler) NoteDeleted(id hostport.ID) {
	written, notes := netconf.CachedAt(r.Node.Host, id), r.State.Deleted()
	if written.IsZero() || r.isNotedAsDeleted(id, written) {
		return
	}
	for _, note := range notes.Sample(4) {
		if netconf.CachedAt(r.Node.Host, note.Key).IsZero() {
			notes.Discard(note)
		}
	}
	_ = notes.Put(id, written) // it logs
}
