package hostport

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Outcome is how far an ADD came.
type Outcome string

// A record that stays at Adding is that of an ADD that was killed.
const (
	Adding Outcome = "adding"
	Added  Outcome = "added"
)

// Record is what an ADD leaves for list, doctor and repair.
type Record struct {
	Request Attachment    `json:"request"`
	Netns   NetnsIdentity `json:"sandbox"`
	Time    time.Time     `json:"time"`
	// Uptime puts the ADDs of one boot in order, even if the clock is set between them.
	Uptime time.Duration `json:"uptime"`
	// Joined is the uptime at the attachment's first ADD. Files of the first release do not have it.
	Joined time.Duration `json:"joined,omitempty"`
	// Rank stands in for Uptime against other pods, if the rules went behind another attachment of the container.
	Rank    time.Duration `json:"rank,omitempty"`
	Outcome Outcome       `json:"outcome"`
	Store   Store         `json:"store,omitempty"`
	// Guarded is only in the records of releases that guarded an interface with firewall rules.
	Guarded string `json:"guarded,omitempty"`
	// Strays are an earlier ADD's rules in another store, which this one could not remove.
	Strays []StaleRules `json:"strays,omitempty"`
	// FromCache is true of a record that was made from libcni's cache, and is not in a file.
	FromCache bool `json:"-"`
}

func newRecord(a Attachment, netns NetnsIdentity, earlier *Record) Record {
	r := Record{Request: a, Netns: netns, Time: time.Now().UTC(), Uptime: Uptime(), Outcome: Adding}
	if r.Joined = r.Uptime; earlier != nil && !earlier.Netns.IsEarlierBoot() {
		r.Joined = cmp.Or(earlier.Joined, earlier.Uptime)
	}
	return r
}

// Uptime is the time since the node booted.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel that Go runs on has this clock
	return time.Duration(now.Nano())
}

// rank is higher for the newer of two pods.
func (r Record) rank() time.Duration { return cmp.Or(r.Rank, r.Uptime) }

// addresses are those that the attachment's rules lead to.
func (r Record) addresses() []netip.Addr {
	addresses := AddressesOf(r.Request.Addresses)
	for _, stray := range r.Strays {
		addresses = append(addresses, stray.Address)
	}
	return addresses
}

func (m *Manager) records() state.Folder[Record] {
	return state.In[Record](m.State, "records").IndexedBy(Record.addresses)
}

// RecordFiles returns the records, damaged ones too, of the attachments that are wanted; nil wants all.
func (m *Manager) RecordFiles(wanted func(ID) bool) []*state.File[Record] {
	files := m.records().List(wanted)
	for _, file := range files {
		file.Value.Request.ID = file.Key
	}
	return files
}

// record returns nil if there is none that can be read.
func (m *Manager) record(id ID) *Record {
	file := m.records().Get(id)
	if file == nil || file.Err != nil {
		return nil
	}
	file.Value.Request.ID = id
	return &file.Value
}

// recordOwning returns the record of the attachment that an entry belongs to, or nil.
func (m *Manager) recordOwning(entry Entry) *Record {
	for _, file := range m.RecordFiles(entry.Owner.mayBeIn) {
		if file.Err == nil && file.Value.Request.owns(entry) {
			return &file.Value
		}
	}
	return nil
}

// DiscardRecord removes a damaged record.
func (m *Manager) DiscardRecord(file *state.File[Record]) { m.records().Discard(file) }
