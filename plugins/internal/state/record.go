package state

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Outcome is how far an ADD came.
type Outcome string

// A record that stays at Adding is that of an ADD that was killed.
const (
	Adding Outcome = "adding"
	Added  Outcome = "added"
)

// Record says what an attachment's rules should be. Its uptimes put the ADDs of
// one boot in order, even if the clock is set between them.
type Record struct {
	Request hostport.Attachment `json:"request"`
	Netns   pod.Identity        `json:"sandbox"`
	// Time is the start of the last ADD, and Uptime its end.
	Time   time.Time     `json:"time"`
	Uptime time.Duration `json:"uptime"`
	// Joined is the uptime at the attachment's first ADD.
	Joined time.Duration `json:"joined,omitempty"`
	// Age is its container's.
	Age
	Outcome Outcome        `json:"outcome"`
	Store   hostport.Store `json:"store,omitempty"`
	// FromCache is true of a record that was made from libcni's cache, and is not in a file.
	FromCache bool `json:"-"`
}

// Age says from when a container counts as new.
type Age struct {
	// Rank is the uptime then.
	Rank time.Duration `json:"rank,omitempty"`
	// LastLink is the node's highest interface index then, which dates pods that have no record.
	LastLink int `json:"lastLink,omitempty"`
}

// Records returns the attachments' records.
func (d *Dir) Records() Folder[Record] { return d.records }

// openRecords gives those of earlier releases their defaults.
func (d *Dir) openRecords() Folder[Record] {
	folder := In[Record](d, "records").IndexedBy(func(r Record) []netip.Addr {
		return hostport.AddressesOf(r.Request.Addresses)
	})
	folder.loaded = func(key Key, r *Record) {
		r.Request.ID = key
		r.Joined = cmp.Or(r.Joined, r.Uptime)
		if r.LastLink == 0 && r.Netns.Link != nil {
			r.LastLink = r.Netns.Link.Peer
		}
		if r.Outcome == Added {
			r.Rank = cmp.Or(r.Rank, r.Uptime)
		}
	}
	return folder
}

// Teardown is a DEL of host ports, as it is kept while it is pending.
type Teardown struct {
	// Request is as much as the DEL said, which may be nothing.
	Request hostport.Attachment `json:"request"`
	// Targets are the addresses to which its rules were seen to send traffic.
	Targets []netip.Addr `json:"targets,omitempty"`
}

// PendingTeardown is the file of a DEL that is not finished.
type PendingTeardown = PendingFile[Teardown]

// Addresses are those that the teardown's rules may lead to.
func (t Teardown) Addresses() []netip.Addr {
	return append(hostport.AddressesOf(t.Request.Addresses), t.Targets...)
}

// Teardowns returns the DELs of host ports that are not finished.
func (d *Dir) Teardowns() Queue[Teardown] { return d.teardowns }

func (d *Dir) openTeardowns() Queue[Teardown] {
	folder := In[Pending[Teardown]](d, "pending").IndexedBy(func(p Pending[Teardown]) []netip.Addr {
		if addresses := p.Teardown.Addresses(); addresses != nil || p.Attempts > 0 {
			return addresses
		}
		return []netip.Addr{{}} // nobody has looked yet where its rules lead
	})
	folder.loaded = func(key Key, p *Pending[Teardown]) { p.Teardown.Request.ID = key }
	return Queue[Teardown]{Folder: folder}
}

// Deleted returns a note for each attachment that has had its DEL and is still in libcni's cache, as it is until
// the DEL of every plugin has succeeded. The note has the time of the cache's file, which a later ADD writes anew.
func (d *Dir) Deleted() Folder[time.Time] { return In[time.Time](d, "deleted") }
