package explain

import (
	"fmt"
	"net/netip"
	"strconv"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// stopped explains a packet that did not get through the node.
func (o observation) stopped(name string, p *trace.Packet) Step {
	last := p.Last
	what := fmt.Sprintf("the %s from %s to %s", name, last.Source, last.Dest)
	// An input rule that drops a packet which should have been forwarded is not the cause.
	if step := o.markedAstray(name, p); last.Hook == trace.Input && step.Code != "" {
		return step
	}
	enders := o.met(p, func(r meeting) bool {
		e := r.event
		if r.store == hostport.Legacy {
			takes := r.drops() || r.has(netfilter.Queue, netfilter.TProxy, "TARPIT", "SYNPROXY")
			return takes && !p.Dropped && e.Stage == trace.Before
		}
		return e.Action == trace.Drop ||
			e.Checkpoint == last.Checkpoint && (e.Action == trace.Queue || e.Action == trace.Stolen)
	})
	switch {
	case enders == nil:
		return o.vanished(what, p)
	case len(enders) > 1:
		return o.oneOf(suspect(Dropped, "%s was dropped at %s", what, last.Hook), enders)
	}
	r := enders[0]
	if p.Dropped || r.drops() || r.has(netfilter.TProxy) {
		return o.allow(fail(Dropped, "%s was dropped by %s", what, r), r)
	}
	return o.quote(fail(Unknown, "%s was last seen at %s, which took it out of netfilter", what, r), r.rule).
		advise("see the log of the program that this rule belongs to")
}

// markedAstray names the rule whose mark has changed a packet's route, as a transparent proxy's does.
func (o observation) markedAstray(name string, p *trace.Packet) Step {
	routed := p.Routed
	route, _ := routeOf(p)
	as := lookupOf(p)
	as.Mark = 0
	unmarked, _ := routeTo(routed.Dest.Addr(), as)
	marker, found := o.lastMet(p, func(r meeting) bool { return r.hook == routed.Hook && r.setsMark() })
	if !found || route.LinkIndex == unmarked.LinkIndex {
		return nothingToSay
	}
	rules, _ := o.routingRules(route.Table)
	return o.allow(fail(Diverted, "the %s to %s was routed to %s and not to %s%s. It had the mark %#x from %s",
		name, routed.Dest, o.name(route.LinkIndex), o.name(unmarked.LinkIndex), rules, routed.Mark, marker), marker)
}

// vanished explains a packet that no rule is known to have stopped.
func (o observation) vanished(what string, p *trace.Packet) Step {
	last := p.Last.Checkpoint
	unknown := suspect(Unknown, "%s was last seen at the %s hook, and no rule is known to have stopped it", what, last.Hook).
		advise("look at what else takes packets there: routing rules, IPsec, IPVS, ebtables or a BPF program")
	route, _ := routeOf(p)
	rules, _ := o.routingRules(route.Table)
	switch {
	case last.Hook == trace.Prerouting && last.Stage == trace.Last:
		return firstFault(o.unrouted(p).proven(), unknown)
	case last.Hook == trace.Input && rules != "":
		return fail(Diverted, "%s was routed to this node itself%s",
			what, rules).advise("exempt the pods' traffic from that routing rule")
	case last.Table == "raw" && conntrackSysctl("count") >= conntrackSysctl("max")*99/100:
		return fail(Dropped, "%s was dropped by conntrack, whose table has reached net.netfilter.nf_conntrack_max", what).
			advise("raise that limit, or find what opens so many connections")
	}
	return unknown
}

func conntrackSysctl(name string) int {
	text, _ := sysctl.Sysctl("net.netfilter.nf_conntrack_" + name)
	number, _ := strconv.Atoi(text)
	return number
}

// unrouted explains a packet that passed prerouting and reached no other hook.
func (o observation) unrouted(p *trace.Packet) Step {
	last := p.Last
	in, source, dest := o.name(last.In), last.Source.Addr(), last.Dest.Addr()
	_, err := routeOf(p)
	forwarding, hairpin := o.checkForwardingOn(in), o.checkHairpin(source)
	filter := linkSysctl(o.family, in, "rp_filter")
	filters := source.Is4() && (!sysctlIs(filter, "0") || !sysctlIs("net.ipv4.conf.all.rp_filter", "0"))
	switch {
	case source == dest && hairpin.Code != "":
		return hairpin
	case source.Is6() && source.IsLinkLocalUnicast():
		return suspect(Unreachable, "the client %s has a link-local address, and the kernel forwards no such packet",
			source).
			advise("connect to an address of the node that is not link-local")
	case forwarding.Code != "" && !isLocal(dest):
		return forwarding
	case err == nil:
		return nothingToSay
	case filters && o.linkTo(source) != in && o.linkTo(dest) != allLinks:
		step := o.routeRepliesBack(suspect(Unreachable,
			"the node's route back to %s is not by %s, where the packet came in, so the reverse path filter (%s) drops it",
			source, in, filter))
		if step.Commands != nil {
			return step.run("sysctl -w %s=2", filter)
		}
		return step
	case dest == o.PodIP:
		return o.checkRoute(lookupOf(p)).adding(". The packet came in by %s", in)
	}
	rules, _ := o.routingRules(0)
	return suspect(Unreachable, "the node has no route to %s for a packet from %s on %s: %v%s",
		dest, source, in, err, rules).
		advise("add the route, or correct the routing rule that hides it")
}

// untracked names the rule that keeps a connection's packets from one conntrack entry.
func (o observation) untracked(outcome string) Step {
	for _, p := range []*trace.Packet{&o.Reply, &o.Request} {
		if culprit, found := o.lastMet(p, func(r meeting) bool { return r.SetsConntrack }); found {
			return o.allow(fail(Diverted, "%s, because of a notrack rule or a conntrack zone: %s",
				outcome, culprit), culprit)
		}
	}
	return suspect(Unknown, "%s, and no rule is known to be the cause", outcome).
		advise("run `portmap-shim doctor`, and look for a program that changes conntrack entries, also in tc and Open vSwitch")
}

// misdirected explains a request that left NAT for somewhere else than the pod.
func (o observation) misdirected(to netip.AddrPort) Step {
	what, unchanged := fmt.Sprint("the request from ", o.from), to == o.asked
	takers := o.met(&o.Request, func(r meeting) bool { return r.sendsTo(to) })
	// The last rule that ended a chain in the pod's own table has ended the way to the pod's rules.
	skipper, skipped := o.lastMet(&o.Request, func(r meeting) bool {
		ends := r.has(netfilter.Accept) || r.has(netfilter.Return) && !o.Rules.Conditional
		return ends && o.isOwnTable(r.chain) && r.hook != trace.Input && r.hook != trace.Postrouting
	})
	outcome := fmt.Sprintf("%s went to %s and not to %s", what, to, o.Owner)
	untracked := o.untracked(outcome)
	switch {
	case len(takers) == 1:
		return o.diverted(takers[0].rule, what, o.asked).adding(" and sent it to %s", to).proven()
	case len(takers) > 1:
		return o.oneOf(suspect(Diverted, "%s", outcome), takers)
	case unchanged && skipped:
		return o.diverted(skipper.rule, what, o.asked).proven()
	case untracked.certain && !o.Request.KnownFlow:
	case unchanged && o.Rules.Conditional:
		return fail(NoMapping, "%s is mapped only under its network's conditions, and %s on %s did not meet them",
			o.host(), what, o.in).
			advise(`change "conditionsV4" or "conditionsV6" in the network's configuration, and recreate the pod`)
	case o.Request.KnownFlow:
		// The rule that began the flow may still be there.
		return firstFault(*o.step(conflictsStep),
			suspect(Diverted, "%s, because conntrack has an old entry for that flow", outcome).
				advise("delete the port's conntrack entries")).
			run("conntrack -D -f ipv%c -p %s --orig-port-dst %d", o.version(), o.Protocol, o.HostPort).
			proven()
	}
	return untracked
}
