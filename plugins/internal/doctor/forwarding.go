package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
)

var forwardingSysctl = map[xtables.Family]string{xtables.IPv4: "net.ipv4.ip_forward", xtables.IPv6: "net.ipv6.conf.all.forwarding"}

// checkForwarding looks at the way from the DNAT to the pod. With no pod yet it
// only warns, since the first pod's plugins may open that way.
func (e *exam) checkForwarding(ctx context.Context, inv *inventory.Inventory) {
	for _, family := range xtables.Families() {
		packets := e.packets(inv, family)
		severity := errorIf(len(packets) > 0)
		if len(packets) == 0 {
			if family == xtables.IPv6 {
				continue
			}
			packets = []packet{{owner: "a pod"}}
		}
		name := forwardingSysctl[family]
		if value, _ := sysctl.Sysctl(name); value == "0" {
			e.find(ForwardingOff, severity, name+" is 0, so no other machine reaches a host port", "run `sysctl -w "+name+"=1`, and keep it in /etc/sysctl.d")
		}
		for _, mode := range xtables.Modes() {
			if dropped := e.dropped(ctx, mode, family, packets); dropped != nil {
				command := family.Command() + "-" + string(mode)
				e.find(ForwardDrop, severity, fmt.Sprintf("the FORWARD policy of %s is DROP, and no rule accepts a new connection to %s", command, inventory.Some(dropped)),
					"run `"+command+" -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT`, or accept the pods' subnet")
			}
		}
	}
}

// packet is the first of a connection from another machine, after its DNAT. A zero field is unknown.
type packet struct {
	owner    string
	protocol hostport.Protocol
	to       netip.AddrPort
	out      string
	// in are the interfaces by which it may have come.
	in []string
}

// packets returns one for each pod that other machines should reach.
func (e *exam) packets(inv *inventory.Inventory, family xtables.Family) (packets []packet) {
	uplinks := uplinks(family)
	for _, a := range inv.Attachments {
		forwards := a.Forwards()
		i := slices.IndexFunc(forwards, func(f hostport.Forward) bool {
			return xtables.FamilyOf(f.Target.Addr()) == family && !f.HostIP.IsLoopback()
		})
		if i >= 0 && a.Liveness.Life != hostport.Dead {
			f := forwards[i]
			way, _ := hostport.RouteTo(f.Target.Addr())
			in := slices.DeleteFunc(slices.Clone(uplinks), func(name string) bool { return name == way.Link })
			packets = append(packets, packet{fmt.Sprintf("%s at %s", a.Owner, f.Target), f.Protocol, f.Target, way.Link, in})
		}
	}
	return packets
}

// uplinks are the interfaces that may lead to other machines. A bridge is taken
// for a container network's, as docker0 is, unless it has the default route.
func uplinks(family xtables.Family) (names []string) {
	faraway := map[xtables.Family]string{xtables.IPv4: "203.0.113.1", xtables.IPv6: "2001:db8:ffff::1"}[family]
	usual, _ := hostport.RouteTo(netip.MustParseAddr(faraway))
	links, _ := netlink.LinkList()
	for _, link := range links {
		if name := link.Attrs().Name; name == usual.Link || usual.Link == "" && link.Type() != "bridge" && name != "lo" {
			names = append(names, name)
		}
	}
	return names
}

func (e *exam) dropped(ctx context.Context, mode xtables.Mode, family xtables.Family, packets []packet) (owners []string) {
	table, err := e.node.Iptables(mode).Table(ctx, family, "filter")
	if err != nil {
		return nil
	}
	if drops, _ := table.DropsByDefault("FORWARD"); !drops {
		return nil
	}
	for _, p := range packets {
		if !p.isAccepted(ctx, table, "FORWARD", map[string]bool{}) {
			owners = append(owners, p.owner)
		}
	}
	return owners
}

// isAccepted reports whether a rule in the chain, or below it, may accept the
// packet. A match that is not understood is given the benefit of the doubt.
func (p packet) isAccepted(ctx context.Context, table netfilter.Table, name string, visited map[string]bool) bool {
	if visited[name] {
		return false
	}
	visited[name] = true
	chain, _ := table.Chain(ctx, name)
	return chain != nil && slices.ContainsFunc(chain.Rules, func(rule netfilter.Rule) bool {
		return p.mayMatch(rule.Match) && (rule.Target == netfilter.Accept || p.isAccepted(ctx, table, rule.Target, visited))
	})
}

func (p packet) mayMatch(m netfilter.Match) bool {
	pod, port := p.to.Addr(), p.to.Port()
	switch {
	case m.MarkBits != 0, m.States != 0 && m.States&(netfilter.StateNew|netfilter.StateDNAT) == 0:
		return false
	case !pod.IsValid():
		return true
	}
	return !m.Source.Contains(pod) && !m.Source.IsSingleIP() && (!m.Dest.IsValid() || m.Dest.Contains(pod)) &&
		(m.Protocol == 0 || m.Protocol == uint8(p.protocol)) &&
		(m.LastPort == 0 || m.FirstPort <= port && port <= m.LastPort) && (m.Multiport[0] == 0 || slices.Contains(m.Multiport[:], port)) &&
		namesLink(m.Out, p.out) && (m.In == "" || slices.ContainsFunc(p.in, func(link string) bool { return namesLink(m.In, link) }))
}

func namesLink(pattern, link string) bool {
	prefix, isPrefix := strings.CutSuffix(pattern, "+")
	return pattern == "" || pattern == link || isPrefix && strings.HasPrefix(link, prefix)
}
