package explain

import (
	"cmp"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// checkWayBack follows the reply to a client. If none is named, the node's own address stands for one.
func (m *mapping) checkWayBack(client netip.Addr) Step {
	sample := cmp.Or(client, m.sampleAddress())
	// On some kernels a promiscuous bridge does without hairpin mode.
	if step := m.checkHairpin(sample); step.Code != "" && m.bridgesCallNetfilter() && m.own.Promisc == 0 {
		return step
	}
	if m.masquerades(sample) {
		return pass("to the node, which masquerades the client")
	}
	step := m.checkPodRoute(sample)
	if step.Status == Note && !client.IsValid() {
		step.Code = "" // a second network need not have a way to every client
	}
	return step
}

// checkPodRoute asks the pod how it would answer a client, as the pod sees that client.
func (m *mapping) checkPodRoute(client netip.Addr) Step {
	if client == m.PodIP {
		return m.needsSNAT(client)
	}
	if !m.seesStack() || client.IsLoopback() {
		return note("not seen")
	}
	var route netlink.Route
	var err error
	m.inside.do(func() { route, err = routeTo(client, &lookup{SrcAddr: m.PodIP.AsSlice()}) })
	own, other := m.inside.link.Name, m.inside.name(route.LinkIndex)
	switch {
	case err != nil:
		step := suspect(Unreachable, "%s has no route back to %s: %v", m.Owner, client, err).
			advise(`add "routes" to the network's ipam, or set "masqAll" so that the pod answers the node`)
		if m.subnet.Addr() == m.PodIP {
			return step
		}
		return step.run("nsenter --net=%s ip route replace default via %s dev %s", m.inside.Path(), m.subnet.Addr(), own)
	case other != own:
		// That link may lead to this node too, which only a packet can tell.
		return suspect(Unreachable, "%s gets the request by %s, but its route back to %s is by %s",
			m.Owner, own, client, other).
			advise(`map the port on the network that has the pod's default route, or set "masqAll"`).
			excused()
	}
	return pass("from the pod to %s by %s", client, own)
}

// masquerades reports whether the mapping's rules are meant to hide a client.
func (m *mapping) masquerades(client netip.Addr) bool {
	kind := hostport.FromElsewhere
	if client.IsLoopback() {
		kind = hostport.FromLocalhost
	} else if m.subnet.Contains(client) {
		kind = hostport.FromSubnet
	}
	return m.Masquerades&kind != 0
}

func (m *mapping) needsSNAT(client netip.Addr) Step {
	return suspect(Unreachable,
		"the client %s is on the pod's own link and is not masqueraded, so the reply does not pass the node", client).
		advise(`set "snat" to true in the network, and recreate the pod`)
}

// checkHairpin matters if the pod's packet to its own host port is bridged, and would leave by the port that it came in by.
func (m *mapping) checkHairpin(client netip.Addr) Step {
	if client != m.PodIP || m.own == nil || m.own == m.peer {
		return nothingToSay
	}
	if port, err := netlink.LinkGetProtinfo(m.peer); err != nil || port.Hairpin {
		return nothingToSay
	}
	return suspect(Unreachable, "hairpin mode is off on %s, so the bridge does not send the packets of %s back to it",
		m.peer.Name, m.Owner).
		advise(`set "hairpinMode" in the bridge plugin's configuration; until the pod is recreated`).
		run("ip link set %s type bridge_slave hairpin on", m.peer.Name)
}

func (m *mapping) bridgesCallNetfilter() bool {
	return sysctlIs("net.bridge.bridge-nf-call-"+m.family.Command(), "1")
}
