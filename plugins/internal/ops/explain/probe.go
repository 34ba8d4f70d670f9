package explain

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/socket"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const (
	// probeTime lets a lost SYN be sent again.
	probeTime = 2500 * time.Millisecond
	// datagramProbeTime is how long a UDP probe waits for a refusal.
	datagramProbeTime = 300 * time.Millisecond
)

var (
	errNoAnswer = errors.New("no answer")
	errNoSCTP   = errors.New("the kernel has not loaded SCTP")
)

// probe is a connection from the node to a host port.
type probe struct {
	from, to netip.AddrPort
	// err is nil if the port answered.
	err error
	// server is where conntrack sent it; zero if that is not known.
	server netip.AddrPort
}

func (p probe) refused() bool { return errors.Is(p.err, unix.ECONNREFUSED) }

// sendProbe connects and closes. UDP has no connections, so it gets an empty datagram.
func sendProbe(ctx context.Context, protocol hostport.Protocol, to netip.AddrPort) probe {
	p := probe{to: to}
	kind, wait := unix.SOCK_STREAM, probeTime
	switch {
	case protocol == hostport.UDP:
		kind, wait = unix.SOCK_DGRAM, datagramProbeTime
	case protocol == hostport.SCTP && !hasSCTP():
		return probe{to: to, err: errNoSCTP}
	}
	conn, err := socket.Socket(int(xtables.FamilyOf(to.Addr())), kind, int(protocol), "probe", nil)
	if err != nil {
		return probe{to: to, err: err}
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if _, p.err = conn.Connect(ctx, sockaddrOf(to)); p.err == nil && protocol == hostport.UDP {
		if p.err = conn.Sendto(ctx, nil, 0, sockaddrOf(to)); p.err == nil {
			_, _, p.err = conn.Recvfrom(ctx, make([]byte, 1), 0)
		}
	}
	if errno, ok := errors.AsType[unix.Errno](p.err); ok {
		p.err = errno
	} else if p.err != nil {
		p.err = errNoAnswer
	}
	local, _ := conn.Getsockname()
	p.from = addrPortOf(local)
	p.server = serverOf(protocol, p.from.Port(), to)
	return p
}

func sockaddrOf(at netip.AddrPort) unix.Sockaddr {
	if at.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

func addrPortOf(at unix.Sockaddr) netip.AddrPort {
	switch at := at.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(at.Addr), uint16(at.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(at.Addr), uint16(at.Port))
	}
	return netip.AddrPort{}
}

// serverOf asks conntrack where a connection from this node went. A TCP reset removes the entry.
func serverOf(protocol hostport.Protocol, sourcePort uint16, to netip.AddrPort) netip.AddrPort {
	flows, _ := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.InetFamily(xtables.FamilyOf(to.Addr())))
	for _, flow := range flows {
		asked := netip.AddrPortFrom(addrOf(flow.Forward.DstIP), flow.Forward.DstPort)
		if flow.Forward.Protocol == uint8(protocol) && flow.Forward.SrcPort == sourcePort && asked == to && isLocal(addrOf(flow.Forward.SrcIP)) {
			return netip.AddrPortFrom(addrOf(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
		}
	}
	return netip.AddrPort{}
}

// probeAddress is the mapping's address, or else one that other machines would use.
func (c *Checker) probeAddress(m Mapping) netip.Addr {
	if !m.HostIP.IsUnspecified() {
		return m.HostIP
	}
	for _, u := range c.uplinksOf(m) {
		if isUp(u.link) && !slices.Contains(m.taken, u.Addr()) {
			return u.Addr()
		}
	}
	for _, a := range c.addresses {
		if overlap(a.Addr(), m.HostIP) && isUp(a.link) && !slices.Contains(m.taken, a.Addr()) && !a.Addr().IsLoopback() && a.link.Attrs().Name != serviceLink {
			return a.Addr()
		}
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// checkInside probes the port, and weighs that against what the pod listens on.
func (c *Checker) checkInside(ctx context.Context, m Mapping, pod *Pod) (steps []Step, answered bool) {
	const name = "probe"
	listening := pod.CheckSocket(m)
	p := sendProbe(ctx, m.Protocol, netip.AddrPortFrom(c.probeAddress(m), m.HostPort))
	outcome := fmt.Sprintf("from this node to %s: %v", p.to, p.err)
	var step Step
	switch untranslated := !p.server.IsValid() || p.server == p.to; {
	case m.conditional && untranslated && (p.err != nil || p.server.IsValid()):
		step = suspect(name, "the network's conditions may leave out this node", verdictf(Unknown,
			"%s has conditions, and they seem to leave out a connection from this node; other clients were not observed", m.host()).advise(traceAdvice, m.traceCommand()))
	case p.server.IsValid() && p.server != m.target():
		step = suspect(name, fmt.Sprintf("from this node to %s, went to %s", p.to, p.server), c.probeDiverted(ctx, m, p))
	case p.err == nil:
		if step = pass(name, fmt.Sprint("answered from this node at ", p.to)); listening.Status == Fail {
			listening = note(listening.Name, "none has that port, so the pod redirects it inside")
		}
	case listening.Status == Fail:
		step, listening.certain = note(name, outcome), p.refused()
	case listening.Status == Pass && m.Protocol == hostport.UDP && errors.Is(p.err, errNoAnswer):
		step = pass(name, fmt.Sprintf("an empty datagram to %s was not refused", p.to))
	default:
		step = suspect(name, outcome, verdictf(Unknown, "a connection from this node to %s failed (%v), and nothing that was read explains it. Traffic from outside was not observed", p.to, p.err).
			advise(traceAdvice, m.traceCommand()))
	}
	return []Step{listening, step}, p.err == nil && step.Status == Pass
}

const traceAdvice = "have the kernel trace a connection, and connect to the port while this waits"

func (c *Checker) probeDiverted(ctx context.Context, m Mapping, p probe) *Verdict {
	request := packet{protocol: m.Protocol, source: p.from.Addr(), dest: p.to, out: "lo", states: netfilter.StateNew}
	if r, found := c.findNAT(ctx, request, p.server, trace.Output); found {
		return c.diverted(ctx, m, r, "a connection from this node", p.to, p.server)
	}
	return verdictf(Diverted, "a connection from this node to %s went to %s and not to %s, but the rule that did it was not found", p.to, p.server, m.Owner).
		advise(traceAdvice, m.traceCommand())
}
