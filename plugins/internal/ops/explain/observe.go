package explain

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// observation reads a traced connection. Its failures are certain, unless another
// connection could tell more.
type observation struct {
	*mapping
	*trace.Connection
	// from and asked are the request's source and destination as it came.
	from, asked netip.AddrPort
	client      netip.Addr
	fromNode    bool
	// inIndex is that of the link by which it came; zero if it is from this node.
	inIndex int
	// in names the link by which it came; lo if it is from this node.
	in string
}

// follow adds the steps of the request to the pod and of the reply to the client, as far as they came.
func (o observation) follow() (steps []Step) {
	goesOn := func(name string, step Step) bool {
		steps = append(steps, step.named(name))
		return step.Status != Fail
	}
	goesOn("arrival", pass("from %s to %s, on %s", o.from, o.asked, o.in))
	if goesOn("nat", o.nat()) && goesOn("request", o.request()) && goesOn("reply", o.reply()) && o.Protocol == hostport.TCP {
		goesOn("handshake", o.handshake())
	}
	return steps
}

func (o observation) nat() Step {
	switch to := o.Request.Routed.Dest; {
	case !to.IsValid():
		return o.stopped("request", &o.Request)
	case to != o.target:
		return o.misdirected(to)
	}
	return pass("to %s", o.target)
}

// request holds the link by which it left against the pod's own, even if somebody answered.
func (o observation) request() Step {
	p := &o.Request
	if !p.Left() {
		return o.stopped("request", p)
	}
	out := o.name(p.Last.Out)
	step := pass("left for the pod by %s, from %s", out, p.Last.Source)
	if route := o.step(RouteStep); out == o.out && route.Status != Fail {
		if route.Status == Note && o.link.Index != 0 && o.received() == o.receivedBefore {
			step = suspect(Unknown, "the request left by %s, and nothing shows that it reached %s", o.out, o.Owner).
				advise("see where that link takes the packets for %s", o.PodIP)
		}
		return firstFault(o.checkNeighbour(), step).proven()
	}
	return firstFault(o.markedAstray("request", p), o.checkRoute(lookupOf(p)), step).proven()
}

func (o observation) reply() Step {
	p := &o.Reply
	if !p.Seen() {
		return o.silence().proven()
	}
	last := p.Last
	out := o.name(last.Out)
	route, _ := routeOf(p)
	hop := cmp.Or(addrOf(route.Gw), o.client)
	_, silent := o.neighbourAt(hop, out)
	switch {
	case p.First().Refusal:
		return o.refusedByPod().proven()
	case !p.KnownFlow && p.Routed.Dest.IsValid():
		return o.untracked("the reply did not find the request's conntrack entry, so it was not translated back")
	case p.Delivered() && o.fromNode:
		return pass("came back to this node")
	case !p.Left() || last.Source != o.asked:
		return o.stopped("reply", p)
	// Another link may lead to the client too, and only the client's next packet can prove that.
	case last.Out != o.inIndex && (!o.Confirmation.Seen() || o.Confirmation.First().In != o.inIndex):
		return o.wrongUplink(route.Table, out)
	case silent && !o.Confirmation.Seen():
		return fail(Unreachable, "the reply to %s must go to %s, and nobody on %s answers for that address",
			o.client, hop, out).
			advise("correct the node's route to the client, or its gateway")
	}
	return pass("left for the client by %s, from %s", out, last.Source)
}

func (o observation) handshake() Step {
	p := &o.Confirmation
	switch {
	case !p.Seen() || p.First().Refusal:
		return suspect(Unknown, "the pod's reply left this node for %s, but the client did not complete the handshake",
			o.from).
			advise("follow the way from this node to the client: its gateway, a firewall, a load balancer. The client may also have given up")
	case !p.Left():
		return o.stopped("client's second packet", p)
	}
	return pass("completed")
}

// silence explains a request that left for the pod and got no reply.
func (o observation) silence() Step {
	sent := o.Request.Last
	unknown := suspect(Unknown, "the request was last seen leaving by %s for %s, and no reply came",
		o.name(sent.Out), o.target).
		advise("look for a firewall inside the pod, or a network policy that BPF enforces; a UDP service need not reply at all")
	if probe := o.step(probeStep); probe.Code == NotListening {
		unknown = *probe // a UDP port refuses by ICMP, which is not traced
	}
	return firstFault(o.checkMasquerade(), o.checkPodRoute(sent.Source.Addr()), *o.step(SocketStep), unknown)
}

// checkMasquerade is for a request that kept its source, though the reply passes the node only if it does not.
func (o observation) checkMasquerade() Step {
	sent, client := o.Request.Last, o.client
	bridged := o.bridgesCallNetfilter()
	switch hairpin := o.checkHairpin(client); {
	case hairpin.Code != "" && bridged:
		return hairpin
	case sent.Source.Addr() != client:
		return nothingToSay
	case o.masquerades(client):
	case o.inIndex == sent.Out && o.subnet.Contains(client) && !bridged:
		return o.needsSNAT(client)
	default:
		return nothingToSay
	}
	step := suspect(Unreachable, "the network masquerades the client %s, but its request left unchanged", client)
	// iptables marks the request, and masquerades by that mark later.
	culprit, found := o.lastMet(&o.Request, func(r meeting) bool {
		return r.setsMark() || r.table == "nat" && r.hook == trace.Postrouting && r.has(netfilter.Accept)
	})
	if found {
		step = o.quote(step.adding("; %s overwrote the packet's mark, or came before the masquerading", culprit),
			culprit.rule)
	}
	return step.advise(`set "backend" to "nftables", which needs no mark, and recreate the pod; or masquerade by conntrack`).
		run(o.iptablesOn("nat")+" -I POSTROUTING -s %s -d %s -m conntrack --ctstate DNAT -j MASQUERADE",
			o.subnetOf(client).Masked(), o.PodIP)
}

func (o observation) iptablesOn(table string) string {
	return o.iptables(chain{o.Store, o.family, table, ""})
}

// wrongUplink explains a reply that left by another link than the request came in by.
func (o observation) wrongUplink(table int, out string) Step {
	rules, _ := o.routingRules(table)
	step := fail(Unreachable,
		"the request came in by %s, but the reply to %s left by %s. It is routed while it still has the pod's address%s",
		o.in, o.client, out, cmp.Or(rules, ", by the main table"))
	// Without a handshake, the evidence is a routing rule, or that the node's own sockets would answer by the right link.
	own, _ := routeTo(o.client, &lookup{SrcAddr: o.asked.Addr().AsSlice()})
	if o.Protocol != hostport.TCP && own.LinkIndex != o.inIndex && rules == "" {
		step = step.adding(". Nothing shows whether the client got it")
		step.Code = Unknown
	}
	return o.routeRepliesBack(step)
}

// routeRepliesBack marks the port's connections on the request's link, and gives their replies a table that leads there.
func (o observation) routeRepliesBack(step Step) Step {
	step = step.advise("route the client's replies by %s, and add that to the node's network configuration", o.in)
	// The source selects a table of that link's own. IPv6 keeps to the link only without one.
	in := o.inIndex
	as := &lookup{OifIndex: in, FIBMatch: true, SrcAddr: o.asked.Addr().AsSlice()}
	back, _ := routeTo(o.client, as)
	if back.LinkIndex != in {
		as.SrcAddr = nil
		back, _ = routeTo(o.client, as)
	}
	if back.LinkIndex != in {
		return step
	}
	number, via := 1000+in, ""
	if back.Gw != nil {
		via = fmt.Sprint(" via ", back.Gw)
	}
	mangle := o.iptablesOn("mangle") + " -A PREROUTING "
	return step.
		run(mangle+"-i %s -p %s --dport %d -j CONNMARK --set-mark %d", o.in, o.Protocol, o.HostPort, number).
		run(mangle+"-m conntrack --ctdir REPLY -m connmark --mark %d -j MARK --set-mark %[1]d", number).
		run("ip -%c route replace default"+via+" dev %s table %d", o.version(), o.in, number).
		run("ip -%c rule add pref 1 fwmark %d lookup %[2]d", o.version(), number)
}

// lookupOf is what a packet's route depended on, beside its destination.
func lookupOf(p *trace.Packet) *lookup {
	return &lookup{IifIndex: p.Routed.In, SrcAddr: p.Routed.Source.Addr().AsSlice(), Mark: p.Routed.Mark}
}

// routeOf returns the route that a packet got after its first hook.
func routeOf(p *trace.Packet) (netlink.Route, error) {
	return routeTo(p.Routed.Dest.Addr(), lookupOf(p))
}

// answered is the verdict on a connection that worked.
func (o observation) answered() Step {
	seen := o.Request.Last.Source.Addr()
	step := o.works().
		adding(". A connection from %s reached it, and was answered. The pod sees the source address %s", o.from, seen).
		advise("none is needed; if another client fails, trace that one with --from")
	hider, found := o.lastMet(&o.Request, func(r meeting) bool { return r.has(netfilter.Masquerade, netfilter.SNAT) })
	if found && seen != o.client {
		step = o.quote(step.adding(", because of %s", hider), hider.rule)
	}
	if o.fromNode {
		return step.adding(". That client is this node; traffic from outside was not observed")
	}
	return step
}
