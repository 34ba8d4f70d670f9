package explain

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// mostTries bounds the connections that are traced in the hope of a conclusive one.
const mostTries = 5

// traced waits for a connection, and lets its fate overrule what was only suspected.
func (e *explainer) traced(ctx context.Context, paths []path) (report Report, err error) {
	selector := trace.Selector{Protocol: uint8(e.Port.Protocol), Port: e.Port.Number, Addresses: e.watched(), From: e.From}
	for _, p := range paths {
		selector.Targets = append(selector.Targets, p.target())
	}
	tracer, err := trace.Start(ctx, selector, e.Wait)
	if err != nil {
		return e.untraceable(paths, err), nil
	}
	defer func() { err = errors.Join(err, tracer.Stop()) }()
	e.Waiting(e.Port)

	report = e.noPacket(paths)
	for tries := 0; tries < mostTries; {
		conn, err := tracer.Next(ctx)
		if conn == nil || err != nil {
			return report, err
		}
		if !conn.Request.Seen() {
			continue
		}
		p, mapped := pathTo(paths, conn.Request.First().Dest.Addr())
		if !mapped {
			// The node may have a daemon of its own at that address, so a better connection is waited for.
			if tries == 0 {
				report = e.stray(paths, conn.Request.First())
			}
			continue
		}
		var conclusive bool
		if report, conclusive = e.observed(ctx, p, conn); conclusive {
			break
		}
		tries++
	}
	return report, nil
}

// watched are the addresses that the query covers.
func (e *explainer) watched() (addresses []netip.Addr) {
	if e.Port.Address.IsValid() && !e.Port.Address.IsUnspecified() {
		return []netip.Addr{e.Port.Address}
	}
	for _, a := range e.addresses {
		if overlap(a.Addr(), e.Port.Address) && a.link.Attrs().Name != serviceLink {
			addresses = append(addresses, a.Addr())
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

// pathTo prefers a mapping for that one address.
func pathTo(paths []path, address netip.Addr) (path, bool) {
	for _, p := range slices.Backward(paths) {
		if overlap(p.HostIP, address) && address != netip.IPv6Loopback() {
			return p, true
		}
	}
	return path{}, false
}

func (e *explainer) observed(ctx context.Context, p path, conn *trace.Connection) (report Report, conclusive bool) {
	if step, _ := p.failure(); step.certain {
		return Report{p.steps, *step.Verdict}, true
	}
	o := observation{e.Checker, conn, p.Mapping, e.pod(p.Mapping)}
	seen := o.steps(ctx)
	last := seen[len(seen)-1]
	for _, step := range p.steps {
		if step.Status == Fail && (last.Status != Fail || step.Verdict.Code != last.Verdict.Code) {
			step.Status = Note
		}
		report.Steps = append(report.Steps, step)
	}
	report.Steps = append(report.Steps, seen...)
	if last.Status == Fail {
		report.Verdict = *last.Verdict
		return report, last.certain
	}
	proof := fmt.Sprintf("A connection from %s reached it, and was answered", conn.Request.First().Source)
	if !conn.Reply.Seen() {
		proof = fmt.Sprintf("A datagram from %s was sent on to it", conn.Request.First().Source)
	}
	if o.fromNode() {
		proof += ". That client is this node; traffic from outside was not observed"
	}
	report.Verdict = *e.works(p.Mapping, proof).advise("none is needed; if another client fails, trace that one with --from")
	return report, true
}

// noPacket is the report if nothing arrives. A fault that the node is known to have comes first.
func (e *explainer) noPacket(paths []path) Report {
	report := e.untraced(paths)
	from := ""
	if e.From.IsValid() {
		from = " from " + e.From.String()
	}
	nothing := fmt.Sprintf("no new connection%s to %s arrived in %s", from, e.Port, e.Wait)
	report.Steps = append(report.Steps, Step{Name: "arrival", Status: Fail, Detail: fmt.Sprintf("nothing%s in %s", from, e.Wait)})
	if code := report.Verdict.Code; code == OK || code == Unknown {
		report.Verdict = *verdictf(NoPacket, "%s", nothing).advise("if a client tried meanwhile, look upstream: the address that it uses, a cloud firewall or security group, a load balancer, a router. "+
			"To see what reaches the interfaces", fmt.Sprintf("tcpdump -ni any %s port %d", e.Port.Protocol, e.Port.Number))
	}
	return report
}

// stray is the report on a connection to an address at which the port is not mapped.
func (e *explainer) stray(paths []path, first trace.Event) Report {
	var mapped []string
	for _, p := range paths {
		mapped = append(mapped, HostPort{p.HostIP, e.Port.Port}.String())
	}
	step := fail("arrival", fmt.Sprintf("from %s to %s, which is not mapped", first.Source, first.Dest),
		verdictf(NoMapping, "the client %s connected to %s, but the port is mapped only at %s", first.Source.Addr(), first.Dest, some(mapped)).
			advise("connect to that address, or change the pod's hostIP or address families and recreate it"))
	return Report{append(slices.Clone(paths[0].steps), step), *step.Verdict}
}

func (e *explainer) untraceable(paths []path, why error) Report {
	report := e.untraced(paths)
	report.Steps = append(report.Steps, note("arrival", "not observed, since the kernel refused the trace"))
	if code := report.Verdict.Code; code == OK || code == Unknown {
		first, _, _ := strings.Cut(why.Error(), "\n")
		report.Verdict = *verdictf(Unknown, "%s. The kernel refused the trace: %s", report.Verdict.Summary, first).
			advise("tracing needs CAP_NET_ADMIN, and the modules nf_tables, nft_ct and nft_limit")
	}
	return report
}
