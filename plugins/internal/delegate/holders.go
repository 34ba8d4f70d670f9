package delegate

import (
	"net/netip"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// holder is an attachment that something on the node has seen added.
type holder struct {
	state.Key
	addresses []netip.Addr
	added     time.Time
	// runs is true if its namespace is there.
	runs bool
}

func (m Manager) holders() (holders []holder) {
	runs := func(pod hostport.NetnsIdentity) bool { return pod.Liveness(m.Node.Host).Life == hostport.Alive }
	for _, file := range m.records().List(nil) {
		holders = append(holders, holder{file.Key, file.Value.Addresses, file.Value.Time, runs(file.Value.Sandbox)})
	}
	for _, file := range m.Ports.RecordFiles(nil) {
		holders = append(holders, holder{file.Key, bare(file.Value.Request.Addresses), file.Value.Time, runs(file.Value.Netns)})
	}
	for _, cached := range netconf.ReadCache(m.Node.Host) {
		key := state.Key{Network: cached.Network, Container: cached.Container, Interface: cached.Interface}
		holders = append(holders, holder{key, bare(cached.Addresses), cached.Added, cached.Runs})
	}
	return holders
}

// handedOut reports whether the attachment was added again after the DEL, and
// whether another has one of its addresses. For that, a running pod counts
// whatever its time, since the clock may have been set back.
func (m Manager) handedOut(key state.Key, t *Teardown) (container, address bool) {
	for _, h := range m.holders() {
		h.Delegate = key.Delegate
		if later := h.added.After(t.Time); h.Overlaps(key) {
			container = container || later
		} else if later || h.runs {
			address = address || overlap(h.addresses, t.Addresses)
		}
	}
	return container, address
}
