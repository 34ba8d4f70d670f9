package reconcile

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// purgeFlows removes the flows that the change from the first snapshot to the last has made wrong. NAT
// is decided on a flow's first packet, so they would keep their old destination. A failure is only a warning.
func (s *syncer) purgeFlows() {
	for _, family := range xtables.Families() {
		written, gone := s.changesIn(family)
		isConnectionless := func(f hostport.DNATRule) bool { return f.Protocol != hostport.TCP }
		if len(gone) == 0 && !slices.ContainsFunc(written, isConnectionless) {
			continue
		}
		// The usual DEL has its few TCP ports to itself, and the kernel finds their flows far faster than it lists all.
		isUsualDel := !s.isWide && s.Teardown != nil && !slices.ContainsFunc(gone, isConnectionless)
		if isUsualDel && conntrack.PurgeTranslated(s.Node.Conn, gone) {
			continue
		}
		change := sync.OnceValue(func() *flowChange { return s.flowChange(family, written, gone) })
		count, err := conntrack.Purge(s.Node.Conn, family, func(flow conntrack.Flow) bool { return change().isStale(flow) })
		if err != nil {
			logging.Failure(s.Log, err).Warn("flows that were under way may keep their old destination")
		}
		s.Log.WithField("family", family).WithField("flows", count).Debug("cleared stale flows")
	}
}

// changesIn returns the DNAT rules that were written, and those that were torn down. Flows outlive
// the rules that a reload or a killed DEL took away, so an attachment's files count too.
func (s *syncer) changesIn(family xtables.Family) (written, gone []hostport.DNATRule) {
	for _, task := range s.Tasks {
		if task.Address.IsValid() { // a fence
			continue
		}
		var had []hostport.DNATRule
		for _, rules := range s.before[task.Of.key()].Installed {
			if rules.Family == family {
				had = append(had, rules.DNATRules...)
			}
		}
		switch desired := task.Of.desiredIn(family); {
		case task.Kind == TearDown:
			gone = append(append(gone, had...), task.Of.formerDNATRules(family)...)
		case desired == nil:
			gone = append(gone, had...)
		default:
			written = append(written, desired.DNATRules...)
			if had != nil {
				gone = append(gone, hostport.IndexOf(desired.DNATRules).Unmatched(had)...)
			}
		}
	}
	return written, gone
}

// flowChange is a change of rules in one family.
type flowChange struct {
	// added has the DNAT rules that are now in force for the ports that changed, each port's winner first.
	added, removed hostport.Index
	// subnet is that of the pod that is being added, and arrived are its addresses if their flows can only be an earlier pod's.
	subnet            netip.Prefix
	arrived           []netip.Addr
	isLocal, isUnused func(netip.Addr) bool
}

func (s *syncer) flowChange(family xtables.Family, written, gone []hostport.DNATRule) *flowChange {
	var ports hostport.PortSet
	for _, f := range slices.Concat(written, gone) {
		ports.Add(f.Port)
	}
	var inForce []Installed
	for _, d := range s.Decisions {
		for _, rules := range d.Installed {
			if rules.Family == family && !d.isStale(rules) {
				inForce = append(inForce, rules)
			}
		}
	}
	slices.SortFunc(inForce, func(a, b Installed) int {
		return cmp.Or(cmp.Compare(slices.Index(s.Tables, a.Table()), slices.Index(s.Tables, b.Table())), cmp.Compare(a.Position, b.Position))
	})
	c := &flowChange{added: hostport.Index{}, removed: hostport.IndexOf(gone), isLocal: localAddresses{}.has}
	for _, rules := range inForce {
		for _, f := range rules.DNATRules {
			if ports.Has(f.Port) {
				c.added[f.Port] = append(c.added[f.Port], f)
			}
		}
	}
	var finder pod.Finder
	c.isUnused = func(address netip.Addr) bool {
		return finder.At(address) == nil && (c.subnet.Contains(address) || pod.IsOnBridge(address))
	}
	if own := s.Of(s.Own); own != nil && own.Adding && own.desiredIn(family) != nil {
		c.subnet = own.desiredIn(family).Address
		if own.Rank <= own.Record.Joined {
			c.arrived = own.Pod.Addresses
		}
	}
	return c
}

func destinationOf(flow conntrack.Flow, direction conntrack.Tuple) (hostport.Port, netip.Addr) {
	return hostport.Port{Protocol: hostport.Protocol(flow.Protocol), Number: direction.Dest.Port()}, direction.Dest.Addr()
}

func (c *flowChange) isStale(flow conntrack.Flow) bool {
	if hostport.Protocol(flow.Protocol) == hostport.TCP {
		return c.isTornDown(flow)
	}
	return c.isStaleInbound(flow) || c.isStaleOutbound(flow)
}

// isTornDown is for a TCP connection, which lasts as long as its mapping, even if a newer pod has taken the port.
func (c *flowChange) isTornDown(flow conntrack.Flow) bool {
	port, address := destinationOf(flow, flow.Original)
	carries := func(f hostport.DNATRule) bool {
		return f.Target == flow.Reply.Source && (!f.HostIP.IsValid() || f.HostIP == address)
	}
	return slices.ContainsFunc(c.removed[port], carries) && !slices.ContainsFunc(c.added[port], carries) && c.isLocal(address)
}

// isStaleInbound is for a flow that a client began to a host port.
func (c *flowChange) isStaleInbound(flow conntrack.Flow) bool {
	port, address := destinationOf(flow, flow.Original)
	wrong := slices.ContainsFunc(c.removed[port], func(f hostport.DNATRule) bool { return f.Target == flow.Reply.Source })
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
	port, address := destinationOf(flow, flow.Reply)
	source := flow.Original.Source
	hadPort := func(f hostport.DNATRule) bool { return f.Target.Addr() == source.Addr() }
	lostPort, hasPort := slices.ContainsFunc(c.removed[port], hadPort), slices.ContainsFunc(c.added[port], hadPort)
	var wrong bool
	switch now, mapped := c.added.Match(port, address); {
	case !mapped:
		wrong = lostPort && !hasPort
	case slices.Contains(c.arrived, source.Addr()):
		wrong = true
	case source.Addr() == now.Target.Addr():
		// The port's owner keeps its flows, but for one from where the port no longer leads.
		wrong = source != now.Target && slices.ContainsFunc(c.removed[port], func(f hostport.DNATRule) bool { return f.Target == source })
	default:
		// A running pod's request that merely came from this port number is spared.
		wrong = lostPort || hasPort || flow.Original.Dest.Port() == port.Number || !c.isLocal(source.Addr()) && c.isUnused(source.Addr())
	}
	return wrong && c.isLocal(address) && !c.isLocal(flow.Original.Dest.Addr())
}

// localAddresses asks the routing table, as the rules do, and remembers.
type localAddresses map[netip.Addr]bool

func (known localAddresses) has(address netip.Addr) bool {
	local, asked := known[address]
	if !asked {
		local = pod.IsHostAddress(address)
		known[address] = local
	}
	return local
}
