package hostport

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/services"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// purgeFlows removes the UDP and SCTP flows that now go to the wrong place. The
// plans have the forwards that are in force, each port's winner first, and the
// entries have those that are gone. Arrived are addresses that a pod has just
// been given. A failure is only a warning.
func (m *Manager) purgeFlows(plans []Plan, gone []Entry, arrived ...netip.Addr) {
	for _, family := range xtables.Families() {
		change := flowChange{arrived: arrived, isLocal: localAddresses{}.has, isUnused: (&PodAddresses{}).Lacks}
		var added, removed []Forward
		for _, plan := range plans {
			if plan.Family == family {
				added, change.subnet = append(added, plan.Forwards...), plan.Address
			}
		}
		for _, entry := range gone {
			if entry.Family == family {
				removed = append(removed, entry.Forwards...)
			}
		}
		connectionless := func(f Forward) bool { return f.Protocol != TCP }
		if !slices.ContainsFunc(added, connectionless) && !slices.ContainsFunc(removed, connectionless) {
			continue
		}
		index := sync.OnceFunc(func() { change.added, change.removed = IndexOf(added), IndexOf(removed) })
		count, err := conntrack.Purge(m.Conn, family, func(flow conntrack.Flow) bool {
			index()
			return change.isStale(flow)
		})
		if err != nil {
			logging.Failure(m.Log, err).Warn("flows that were under way may keep their old destination")
		}
		m.Log.WithField("family", family).WithField("flows", count).Debug("cleared stale flows")
	}
}

// flowChange is a change of rules in one family.
type flowChange struct {
	added, removed Index
	// subnet is that of the pod that is being added.
	subnet netip.Prefix
	// arrived are addresses whose flows can only be an earlier pod's.
	arrived           []netip.Addr
	isLocal, isUnused func(netip.Addr) bool
}

func (c *flowChange) isStale(flow conntrack.Flow) bool {
	return c.isStaleInbound(flow) || c.isStaleOutbound(flow)
}

// isStaleInbound is for a flow that a client began to a host port.
func (c *flowChange) isStaleInbound(flow conntrack.Flow) bool {
	port, address := Port{Protocol(flow.Protocol), flow.Original.Dest.Port()}, flow.Original.Dest.Addr()
	wrong := slices.ContainsFunc(c.removed[port], func(f Forward) bool { return f.Target == flow.Reply.Source })
	if now, ok := c.added.Match(port, address); ok {
		wrong = flow.Reply.Source != now.Target
	}
	// The same port number on a resolver, or on a Service, is not a host port.
	return wrong && c.isLocal(address)
}

// isStaleOutbound is for a flow that left the node from a host port, as gossip does
// once it is masqueraded. What the peer sends to that port counts as a reply, and
// goes to the flow's source whatever the rules say.
func (c *flowChange) isStaleOutbound(flow conntrack.Flow) bool {
	port, address, source := Port{Protocol(flow.Protocol), flow.Reply.Dest.Port()}, flow.Reply.Dest.Addr(), flow.Original.Source
	hadPort := func(f Forward) bool { return f.Target.Addr() == source.Addr() }
	lostPort, hasPort := slices.ContainsFunc(c.removed[port], hadPort), slices.ContainsFunc(c.added[port], hadPort)
	var wrong bool
	switch now, mapped := c.added.Match(port, address); {
	case !mapped:
		wrong = lostPort && !hasPort
	case slices.Contains(c.arrived, source.Addr()):
		wrong = true
	case source.Addr() == now.Target.Addr():
		// The port's owner keeps its flows, but for one from where the port no longer leads.
		wrong = source != now.Target && slices.ContainsFunc(c.removed[port], func(f Forward) bool { return f.Target == source })
	default:
		// A running pod's request that merely came from this port number is spared.
		wrong = lostPort || hasPort || flow.Original.Dest.Port() == port.Number || c.wasPod(source.Addr())
	}
	return wrong && c.isLocal(address) && !c.isLocal(flow.Original.Dest.Addr())
}

// wasPod reports whether an address is on a pod network, and no pod has it any more.
func (c *flowChange) wasPod(address netip.Addr) bool {
	return !c.isLocal(address) && (c.subnet.Contains(address) || isOnBridge(address)) && c.isUnused(address)
}

func isOnBridge(address netip.Addr) bool {
	routes, err := netlink.RouteGet(address.AsSlice())
	if err != nil || len(routes) == 0 || routes[0].Gw != nil {
		return false
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	return err == nil && link.Type() == "bridge"
}

// localAddresses asks the routing table, as the rules do, and remembers.
type localAddresses map[netip.Addr]bool

// has is false of ::1, which is never mapped, and of a Service's address that IPVS has bound to the node.
func (known localAddresses) has(address netip.Addr) bool {
	local, asked := known[address]
	if !asked && address != netip.IPv6Loopback() {
		route, _ := lookUpRoute(address, &netlink.RouteGetOptions{FIBMatch: true}) // with no route it is not local
		local = route.Local && !slices.Contains(services.Links, route.Link)
		known[address] = local
	}
	return local
}
