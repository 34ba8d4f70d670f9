package explain

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/socket"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const (
	// probeTime lets a lost SYN be sent again.
	probeTime = 2500 * time.Millisecond
	// datagramProbeTime is how long a UDP probe waits for a refusal.
	datagramProbeTime = 300 * time.Millisecond

	traceAdvice = "run explain with `--wait 60s`, and connect from the client meanwhile"
)

// probe connects from the node and closes; UDP gets an empty datagram. It returns where
// conntrack sent the connection, which a TCP reset makes it forget.
func (m *mapping) probe(to netip.AddrPort, wait time.Duration) (server netip.AddrPort, err error) {
	own, protocol, kind := to.Addr(), m.Protocol, unix.SOCK_STREAM
	switch {
	case protocol == hostport.UDP:
		kind, wait = unix.SOCK_DGRAM, min(wait, datagramProbeTime)
	case protocol == hostport.SCTP && !hasSCTP():
		return server, unix.EPROTONOSUPPORT
	}
	conn, err := socket.Socket(int(xtables.FamilyOf(own)), kind, int(protocol), "probe", nil)
	if err != nil {
		return server, err
	}
	defer conn.Close()
	if err := conn.Bind(sockaddrOf(netip.AddrPortFrom(own, 0))); err != nil {
		return server, err
	}
	var ownPort int
	switch local, _ := conn.Getsockname(); local := local.(type) {
	case *unix.SockaddrInet4:
		ownPort = local.Port
	case *unix.SockaddrInet6:
		ownPort = local.Port
	}
	ctx, cancel := context.WithTimeout(m.ctx, wait)
	defer cancel()
	if _, err = conn.Connect(ctx, sockaddrOf(to)); err == nil && protocol == hostport.UDP {
		if err = conn.Sendto(ctx, nil, 0, sockaddrOf(to)); err == nil {
			_, _, err = conn.Recvfrom(ctx, make([]byte, 1), 0)
		}
	}
	return conntrack.Server(m.conn, uint8(protocol), netip.AddrPortFrom(own, uint16(ownPort)), to), err
}

func sockaddrOf(at netip.AddrPort) unix.Sockaddr {
	if at.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

// checkProbe connects from the node, and weighs the outcome against the steps that were only read.
func (m *mapping) checkProbe(client netip.Addr) Step {
	route, wayBack, listening := m.step(RouteStep), m.step(WayBackStep), m.step(SocketStep)
	to := netip.AddrPortFrom(m.sampleAddress(), m.HostPort)
	m.receivedBefore = m.received()
	server, err := m.probe(to, probeTime)
	if route.Status != Pass && m.received() > m.receivedBefore && (err == nil || route.Status == Note) {
		*route = pass("to the pod by %s, as the probe shows", m.out).named(RouteStep)
	}
	unknown := suspect(Unknown, "a connection from this node to %s", to).advise(traceAdvice)
	neighbour := m.checkNeighbour()
	silentDatagram := m.Protocol == hostport.UDP && errors.Is(err, context.DeadlineExceeded)
	switch {
	case m.Rules.Conditional && (server == to || !server.IsValid() && err != nil):
		return unknown.adding(" seems not to meet the network's conditions; other clients were not observed")
	case server.IsValid() && server != m.target:
		return suspect(Diverted, "a connection from this node to %s went to %s, and not to %s",
			to, server, m.Owner).advise(traceAdvice)
	case neighbour.Code != "":
		return neighbour
	case errors.Is(err, unix.ECONNREFUSED) && !m.mayReject(to):
		listening.certain = listening.Status == Fail && route.Status == Pass
		return m.refusedByPod()
	case err != nil && (!silentDatagram || listening.Status != Pass):
		return unknown.adding(" failed (%v), and nothing that was read explains it", err)
	case route.Status != Pass:
		return unknown.adding(" was not refused, but nothing shows that it reached %s", m.Owner)
	case silentDatagram:
		return pass("an empty datagram to %s was not refused", to)
	}
	*listening = listening.excused()
	if !client.IsValid() {
		*wayBack = wayBack.excused()
	}
	return pass("answered from this node at %s", to)
}

// received counts the packets that the pod's interface has got; zero if that cannot be seen.
func (m *mapping) received() (packets uint64) {
	if m.peer != nil {
		return statistics(m.link.Peer).TxPackets
	}
	if m.inside != nil {
		m.inside.do(func() { packets = statistics(m.link.Index).RxPackets })
	}
	return packets
}

func statistics(index int) *netlink.LinkStatistics {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return &netlink.LinkStatistics{}
	}
	return link.Attrs().Statistics
}

// mayReject reports whether a rule of the node may refuse the node's own connection to the pod.
func (m *mapping) mayReject(to netip.AddrPort) bool {
	met := m.walkHook(trace.Output, m.translated(m.ownRequestTo(to)))
	return slices.ContainsFunc(met, func(r rule) bool { return r.has(netfilter.Reject) })
}

func (m *mapping) refusedByPod() Step {
	return firstFault(*m.step(SocketStep),
		suspect(NotListening, "%s refused a connection to %s/%s", m.Owner, m.target, m.Protocol).
			advise("make the service listen there; if it does, look for a firewall or a redirection inside the pod"))
}
