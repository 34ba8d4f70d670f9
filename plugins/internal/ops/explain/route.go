package explain

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const recreatePod = "recreate the pod, so that its network is set up again"

// CheckRoute follows the links and the route from the node to the pod.
func (c *Checker) CheckRoute(m Mapping, pod *Pod) Step {
	const name = "route"
	var inside, peer netlink.Link
	if pod != nil {
		if inside = pod.linkOf(m.PodIP); inside == nil {
			return fail(name, fmt.Sprint("the pod does not have ", m.PodIP), verdictf(Unreachable, "%s no longer has the address %s", m.Owner, m.PodIP).advise(recreatePod))
		}
		if link := inside.Attrs().Name; !isUp(inside) {
			return fail(name, link+" is down in the pod", verdictf(Unreachable, "%s is down in %s", link, m.Owner).
				advise("bring it up, and recreate the pod if its routes do not come back", pod.command("ip link set "+shellWord(link)+" up")))
		}
		peer = c.peerOf(inside)
	}
	// The entry in the table, and not the result for one packet, shows whether it is the default route.
	route, err := routeTo(m.PodIP, &netlink.RouteGetOptions{FIBMatch: true})
	byDefault := err == nil && isDefault(route)
	if down := c.downLink(m.PodIP, peer, err != nil || byDefault); down != nil {
		return fail(name, down.Attrs().Name+" is down", linkDown(down, fmt.Sprint("which leads to ", m.Owner)))
	}
	out := c.links[route.LinkIndex]
	switch {
	case inside != nil && isSubinterface(inside) && (err != nil || out != nil && out.Attrs().Index == inside.Attrs().ParentIndex && route.Gw == nil):
		return fail(name, "the node cannot reach a "+inside.Type()+" pod", c.subinterfaceUnreachable(m, inside))
	case err != nil:
		return suspect(name, fmt.Sprint("no route to ", m.PodIP), c.noRoute(m, peer, "the node has no route to %s: "+err.Error()))
	case out == nil:
		return pass(name, "to the pod by several paths")
	case peer != nil && byDefault && out != peer && out.Attrs().Index != peer.Attrs().MasterIndex:
		return suspect(name, fmt.Sprint("no route to ", m.PodIP), c.noRoute(m, peer, "the node has no route to %s but the default one, by "+out.Attrs().Name))
	case peer != nil && out.Type() == "bridge" && peer.Attrs().MasterIndex != route.LinkIndex:
		port, bridge := peer.Attrs().Name, out.Attrs().Name
		return suspect(name, port+" is not a port of "+bridge, verdictf(Unreachable, "the route to %s leads to %s, but the pod's %s is not a port of that bridge", m.PodIP, bridge, port).
			advise("attach it again", fmt.Sprintf("ip link set %s master %s", shellWord(port), shellWord(bridge))))
	}
	return pass(name, "to the pod by "+out.Attrs().Name)
}

func isDefault(route netlink.Route) bool {
	if route.Dst == nil {
		return true
	}
	bits, _ := route.Dst.Mask.Size()
	return bits == 0
}

// peerOf returns the node's end of a pod's veth, or nil.
func (c *Checker) peerOf(inside netlink.Link) netlink.Link {
	peer := c.links[inside.Attrs().ParentIndex]
	if inside.Type() != "veth" || peer == nil || peer.Type() != "veth" || peer.Attrs().ParentIndex != inside.Attrs().Index {
		return nil
	}
	return peer
}

// downLink finds the link that is down. It has taken its routes with it, so they cannot name it.
func (c *Checker) downLink(podIP netip.Addr, peer netlink.Link, noRoute bool) netlink.Link {
	if peer != nil {
		if !isUp(peer) {
			return peer
		}
		if bridge := c.links[peer.Attrs().MasterIndex]; bridge != nil && bridge.Type() == "bridge" && !isUp(bridge) {
			return bridge
		}
		return nil
	}
	for _, a := range c.addresses {
		if noRoute && a.Contains(podIP) && !isUp(a.link) {
			return a.link
		}
	}
	return nil
}

func (c *Checker) noRoute(m Mapping, peer netlink.Link, format string) *Verdict {
	verdict := verdictf(Unreachable, format, m.PodIP)
	if peer == nil {
		return verdict.advise("restore the route, or " + recreatePod)
	}
	link := peer.Attrs().Name
	if peer.Attrs().MasterIndex != 0 {
		link = c.name(peer.Attrs().MasterIndex)
	}
	return verdict.advise("add the route, and find out what removed it", fmt.Sprintf("ip route replace %s dev %s", m.PodIP, shellWord(link)))
}

// isSubinterface reports whether a link is of a kind that the kernel keeps apart from its parent.
func isSubinterface(link netlink.Link) bool {
	ipvlan, isIPVlan := link.(*netlink.IPVlan)
	return link.Type() == "macvlan" || isIPVlan && ipvlan.Mode == netlink.IPVLAN_MODE_L2
}

func (c *Checker) subinterfaceUnreachable(m Mapping, inside netlink.Link) *Verdict {
	kind, parent := inside.Type(), c.name(inside.Attrs().ParentIndex)
	mode := map[string]string{"macvlan": "bridge", "ipvlan": "l2"}[kind]
	source := "ADDRESS"
	if own, found := c.gateway(m.PodIP); found {
		source = own.Addr().String()
	}
	return verdictf(Unreachable, "%s is on a %s of %s, and the kernel passes no packets between a %[2]s and its parent", m.Owner, kind, parent).
		advise(fmt.Sprintf(`let clients connect to %s directly, or set "masqAll" and give the node a %s of its own`, m.target(), kind),
			fmt.Sprintf("ip link add hostport0 link %s up type %s mode %s", shellWord(parent), kind, mode),
			fmt.Sprintf("ip address add %s dev hostport0", source),
			fmt.Sprintf("ip route replace %s dev hostport0", m.PodIP))
}

// CheckAnyWayBack fails only if the pod has no route at all to the node's address, which
// stands for a client. Whether a route by another link will do takes a packet to tell.
func (c *Checker) CheckAnyWayBack(m Mapping, pod *Pod) Step {
	const name = "way back"
	if m.masquerades&hostport.FromElsewhere != 0 {
		return pass(name, "to the node, which masquerades every client")
	}
	client := c.probeAddress(m)
	if !pod.Has(m.PodIP) || client.IsLoopback() || len(c.uplinksOf(m)) == 0 {
		return note(name, "not followed, since no other machine reaches the pod")
	}
	if route, err := pod.routeBack(m, client); err == nil && route.LinkIndex != pod.holder(m.PodIP).Attrs().Index {
		return note(name, "the pod answers by "+pod.name(route.LinkIndex))
	}
	return c.checkWayBack(m, pod, client)
}

func (p *Pod) routeBack(m Mapping, client netip.Addr) (route netlink.Route, err error) {
	err = p.do(func() (err error) {
		route, err = routeTo(client, &netlink.RouteGetOptions{SrcAddr: m.PodIP.AsSlice()})
		return err
	})
	return route, err
}

// checkWayBack asks the pod how it would answer a client, as the pod sees that client.
func (c *Checker) checkWayBack(m Mapping, pod *Pod, client netip.Addr) Step {
	const name = "way back"
	inside := pod.holder(m.PodIP).Attrs()
	route, err := pod.routeBack(m, client)
	const masquerade = `, or set "masqAll" so that the pod answers the node`
	switch {
	case err != nil:
		via := "GATEWAY"
		if gateway, found := c.gateway(m.PodIP); found {
			via = gateway.Addr().String()
		}
		return suspect(name, fmt.Sprint("the pod has no route to ", client), verdictf(Unreachable, "%s has no route back to %s: %v", m.Owner, client, err).
			advise(`add "routes" to the network's ipam`+masquerade+"; until the pod is recreated",
				pod.command(fmt.Sprintf("ip route replace default via %s dev %s", via, shellWord(inside.Name)))))
	case client == m.PodIP:
		return suspect(name, "the pod would answer itself", verdictf(Unreachable, "%s is its own client, and its network does not masquerade that", m.Owner).
			advise(`set "snat" to true, and recreate the pod`))
	case route.LinkIndex != inside.Index:
		other := pod.name(route.LinkIndex)
		step := suspect(name, "the pod answers by "+other, verdictf(Unreachable, "%s gets the request by %s, but its route back to %s is by %s, where the reply is not translated",
			m.Owner, inside.Name, client, other).advise("map the port on the network that has the pod's default route"+masquerade))
		if link := pod.links[route.LinkIndex]; link != nil && c.peerOf(link) != nil {
			step.Status = Note // that link leads to this node too
		}
		return step
	}
	return pass(name, fmt.Sprintf("from the pod to %s by %s", client, inside.Name))
}

// checkHairpin returns a failure if the pod cannot reach its own host port. With
// br_netfilter that packet is bridged, and would leave by the port that it came in by.
func (c *Checker) checkHairpin(m Mapping, pod *Pod) (step Step, off bool) {
	peer := c.peerOf(pod.holder(m.PodIP))
	if peer == nil || !bridgesCallNetfilter(m.family()) {
		return step, false
	}
	bridge := c.links[peer.Attrs().MasterIndex]
	if bridge == nil || bridge.Type() != "bridge" || bridge.Attrs().Promisc != 0 {
		return step, false
	}
	if port, err := netlink.LinkGetProtinfo(peer); err != nil || port.Hairpin {
		return step, false
	}
	port := peer.Attrs().Name
	return suspect("hairpin", "off on "+port+", so the pod cannot reach its own port",
		verdictf(Unreachable, "hairpin mode is off on %s, so %s does not send the packets of %s back to it", port, bridge.Attrs().Name, m.Owner).
			advise(`set "hairpinMode" in the bridge plugin's configuration; until the pod is recreated`, "ip link set "+shellWord(port)+" type bridge_slave hairpin on")), true
}

func bridgesCallNetfilter(family xtables.Family) bool {
	return sysctlIs("net.bridge.bridge-nf-call-"+family.Command(), "1")
}
