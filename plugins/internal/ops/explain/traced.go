package explain

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// mostTries bounds the connections that are traced in the hope of a conclusive one.
const mostTries = 5

// traced waits for a connection, and lets its fate overrule what was only suspected.
func (e *explainer) traced() (report Report, err error) {
	tracer, err := trace.Start(e.ctx, e.selector(), e.Wait)
	if err != nil {
		reason, _, _ := strings.Cut(err.Error(), "\n")
		return e.unobserved(suspect(Unknown, "the kernel refused the trace: %s", reason).
			advise("tracing needs CAP_NET_ADMIN, and the modules nf_tables, nft_ct and nft_limit")), nil
	}
	defer func() { err = errors.Join(err, tracer.Stop()) }()
	e.Waiting(e.Port)

	nothing := suspect(NoPacket, "no new connection to %s arrived in %s", e.Port, e.Wait).
		advise("if a client tried meanwhile, look upstream: the address that it uses, a cloud firewall, a load balancer, a router. "+
			"`tcpdump -ni any %s port %d` shows what reaches the interfaces", e.Port.Protocol, e.Port.Number)
	if e.From.IsValid() {
		nothing = nothing.adding(" from %s", e.From)
	}
	report = e.unobserved(nothing)
	for tries := 0; tries < mostTries; {
		conn, err := tracer.Next(e.ctx)
		if conn == nil || err != nil {
			return report, err
		}
		if !conn.Request.Seen() {
			continue
		}
		first := conn.Request.First()
		if m := e.pathTo(first.Dest.Addr()); m != nil {
			report = m.observed(conn)
			if report.Verdict.certain {
				break
			}
			tries++
		} else if tries == 0 {
			// The node may have a daemon of its own at that address, so a better connection is waited for.
			report = endingIn(e.paths[0].steps,
				suspect(NoMapping, "the client %s connected to %s, but the port is mapped only at %s",
					first.Source.Addr(), first.Dest, some(e.paths[0].taken)).
					advise("connect to that address, or change the pod's hostIP or address families and recreate it").
					named("arrival"))
		}
	}
	return report, nil
}

func (e *explainer) selector() (s trace.Selector) {
	s.Port, s.From = e.Port.Port, e.From
	for _, m := range e.paths {
		s.Targets = append(s.Targets, m.target)
		s.Addresses = append(s.Addresses, m.HostIP) // it may be local by a route alone
	}
	for _, a := range e.addresses {
		if overlap(a.Addr(), e.Port.Address) && !a.isService() {
			s.Addresses = append(s.Addresses, a.Addr())
		}
	}
	if slices.ContainsFunc(e.bases, func(base baseChain) bool { return base.hook == trace.Ingress }) {
		s.Ingress = linkNames(slices.Concat(e.uplinks[xtables.IPv4], e.uplinks[xtables.IPv6]))
	}
	return s
}

// pathTo prefers a mapping for that one address.
func (e *explainer) pathTo(address netip.Addr) *mapping {
	for _, m := range slices.Backward(e.paths) {
		if overlap(m.HostIP, address) && address != netip.IPv6Loopback() {
			return m
		}
	}
	return nil
}

// unobserved is the report if no connection was traced. A fault that the node is known to have comes first.
func (e *explainer) unobserved(why Step) Report {
	untraced := e.untraced()
	report := endingIn(untraced.Steps, why.named("arrival"))
	if code := untraced.Verdict.Code; code != OK && code != Unknown {
		report.Verdict = untraced.Verdict
	}
	return report
}

func (m *mapping) observed(conn *trace.Connection) Report {
	if failure := m.failure(); failure.certain {
		return Report{m.steps, Verdict{failure}}
	}
	m.ruleset = readRuleset(m.ctx, m.conn) // they may have changed during the wait
	first := conn.Request.First()
	o := observation{
		m, conn, first.Source, first.Dest, first.Source.Addr(), first.Hook == trace.Output,
		first.In, m.name(max(first.In, trace.LoopbackIndex)),
	}
	seen := o.follow()
	verdict := seen[len(seen)-1]
	if verdict.Status != Fail {
		verdict = o.answered().proven()
	}
	var steps []Step
	for _, step := range m.steps {
		steps = append(steps, step.excused())
	}
	return Report{append(steps, seen...), Verdict{verdict}}
}
