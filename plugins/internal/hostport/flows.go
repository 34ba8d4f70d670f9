package hostport

import (
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// purgeFlows removes the UDP and SCTP flows that now go to the wrong place:
// those that a plan should have and does not, and those that went to a pod by
// way of rules that are gone. The rules are in force by now, so a failure here
// is a warning.
func (m *Manager) purgeFlows(plans []Plan, gone []Entry) {
	for _, family := range xtables.Families() {
		change := flowChange{isLocal: localAddresses{}.has}
		for _, plan := range plans {
			if plan.Family == family {
				change.added = plan.Forwards
			}
		}
		change.removed = ForwardsOf(slices.DeleteFunc(slices.Clone(gone), func(e Entry) bool { return e.Family != family }))
		connectionless := func(f Forward) bool { return f.Protocol != TCP }
		if !slices.ContainsFunc(change.added, connectionless) && !slices.ContainsFunc(change.removed, connectionless) {
			continue
		}
		count, err := conntrack.Purge(m.Conn, family, change.outdates)
		if err != nil {
			logging.Failure(m.Log, err).Warn("flows that were under way may keep their old destination")
		}
		m.Log.WithField("family", family).WithField("flows", count).Debug("cleared stale flows")
	}
}

type flowChange struct {
	added, removed []Forward
	isLocal        func(netip.Addr) bool

	addedIndex, removedIndex Index
}

func (c *flowChange) outdates(flow conntrack.Flow) bool {
	if c.addedIndex == nil {
		c.addedIndex, c.removedIndex = IndexOf(c.added), IndexOf(c.removed)
	}
	port, address := Port{Protocol(flow.Protocol), flow.Original.Dest.Port()}, flow.Original.Dest.Addr()
	var wrong bool
	if now, ok := c.addedIndex.Match(port, address); ok {
		wrong = flow.Reply.Source != now.Target
	} else {
		wrong = slices.ContainsFunc(c.removedIndex[port], func(f Forward) bool { return f.Target == flow.Reply.Source })
	}
	// The same port number on a resolver, or on a Service, is not a host port.
	return wrong && address != netip.IPv6Loopback() && c.isLocal(address)
}

// localAddresses asks the routing table, as the rules do, and remembers.
type localAddresses map[netip.Addr]bool

func (known localAddresses) has(address netip.Addr) bool {
	local, asked := known[address]
	if !asked {
		way, _ := RouteTo(address) // with no route it is not local
		local, known[address] = way.Local, way.Local
	}
	return local
}
