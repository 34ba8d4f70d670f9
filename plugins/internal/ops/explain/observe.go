package explain

import (
	"context"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// observation reads a traced connection. Its failures are certain, unless another
// connection could tell more.
type observation struct {
	*Checker
	*trace.Connection
	m   Mapping
	pod *Pod
}

// steps follows the request to the pod and the reply back, as far as they came.
func (o observation) steps(ctx context.Context) []Step {
	first := o.Request.First()
	steps := []Step{pass("arrival", fmt.Sprintf("from %s to %s, %s", first.Source, first.Dest, o.origin()))}
	translated, ok := o.Request.Translated()
	switch {
	case !ok:
		return append(steps, o.stopped(ctx, &o.Request))
	case translated.Dest != o.m.target():
		return append(steps, o.misdirected(ctx, translated))
	}
	steps = append(steps, pass("nat", fmt.Sprint("to ", translated.Dest)))
	if _, dropped := o.Request.DroppedBy(); dropped || !o.Request.Left() {
		return append(steps, o.stopped(ctx, &o.Request))
	}
	return append(steps, pass("request", "left for the pod by "+o.name(o.Request.Last().Out)), o.reply(ctx))
}

func (o observation) fromNode() bool { return o.Request.First().Checkpoint.Hook == trace.Output }

func (o observation) origin() string {
	if o.fromNode() {
		return "from this node"
	}
	return "on " + o.name(o.Request.First().In)
}

func (o observation) reply(ctx context.Context) Step {
	_, dropped := o.Reply.DroppedBy()
	switch {
	case !o.Reply.Seen():
		return o.silence()
	case o.Reply.First().Refusal:
		return o.refusal()
	case dropped || !o.Reply.Left() && !o.Reply.Delivered():
		return o.stopped(ctx, &o.Reply)
	case o.Reply.Delivered():
		return pass("reply", "came back to this node")
	case o.Reply.Last().Out != o.Request.First().In:
		return note("reply", fmt.Sprintf("left by %s, though the request came %s", o.name(o.Reply.Last().Out), o.origin()))
	}
	return pass("reply", "left for the client by "+o.name(o.Reply.Last().Out))
}

// proven makes a suspicion about the node into the explanation of a packet's fate.
func proven(name string, suspicion Step) Step { return fail(name, suspicion.Detail, suspicion.Verdict) }

func (o observation) refusal() Step {
	socket := o.pod.CheckSocket(o.m)
	switch socket.Status {
	case Fail:
		return fail("reply", "the pod refused the connection", socket.Verdict)
	case Note:
		return fail("reply", "the pod refused the connection", verdictf(NotListening, "%s refused the connection to %s; its sockets cannot be seen from here", o.m.Owner, o.m.target()).
			advise(fmt.Sprintf("make the service listen on port %d of the pod's address", o.m.ContainerPort)))
	}
	return fail("reply", "the pod refused the connection", o.insidePod("the pod refused it, though it has a socket there"))
}

// silence explains a request that left for the pod and got no reply.
func (o observation) silence() Step {
	const name = "reply"
	sent := o.Request.Last()
	if route, err := routeTo(o.m.PodIP, nil); err == nil && route.LinkIndex != sent.Out {
		return fail(name, "none, since the request left by the wrong link", verdictf(Unreachable,
			"the request left by %s with mark %#x, while the usual route to %s is by %s", o.name(sent.Out), sent.Mark, o.m.PodIP, o.name(route.LinkIndex)).
			advise("correct the routing rule that takes it", fmt.Sprintf("ip -%s rule", o.m.family().String()[3:])))
	}
	suspicions := []Step{o.CheckRoute(o.m, o.pod), o.checkNeighbour(sent), o.checkDirectReply(sent)}
	if o.pod.Has(o.m.PodIP) {
		// A UDP service that sends no reply would look the same as one whose replies take another link.
		if back := o.checkWayBack(o.m, o.pod, sent.Source.Addr()); back.Status == Fail || o.m.Protocol != hostport.UDP {
			suspicions = append(suspicions, back)
		}
	}
	suspicions = append(suspicions, o.pod.CheckSocket(o.m))
	if i := slices.IndexFunc(suspicions, func(s Step) bool { return s.Verdict != nil }); i >= 0 {
		return proven(name, suspicions[i])
	}
	if o.m.Protocol == hostport.UDP && o.pod != nil {
		return note(name, "none was seen, and a UDP service need not send one")
	}
	return fail(name, "none came", o.insidePod("no reply came"))
}

func (o observation) insidePod(outcome string) *Verdict {
	verdict := verdictf(Unknown, "the request was last seen leaving by %s for %s, and %s", o.name(o.Request.Last().Out), o.m.target(), outcome)
	const advice = "look for a firewall inside the pod, or a network policy that BPF enforces"
	if o.pod == nil {
		return verdict.advise(advice)
	}
	return verdict.advise(advice, o.pod.command("nft list ruleset"), o.pod.command(o.m.family().Command()+"-save"))
}

func (o observation) checkNeighbour(sent trace.Event) Step {
	neighbours, _ := netlink.NeighList(sent.Out, int(o.m.family()))
	for _, n := range neighbours {
		if addrOf(n.IP) == o.m.PodIP && n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0 {
			return suspect("", fmt.Sprintf("nobody on %s has %s", o.name(sent.Out), o.m.PodIP), verdictf(Unreachable,
				"nobody on %s answers the node's requests for the link address of %s", o.name(sent.Out), o.m.PodIP).
				advise("if the pod runs, "+recreatePod+"; if it is gone, remove its rules", repairCommand+" --remove "+shellWord(o.m.ShortContainer())))
		}
	}
	return Step{}
}

// checkDirectReply is for a client on the pod's own link, whose replies need not pass the node.
func (o observation) checkDirectReply(sent trace.Event) Step {
	first := o.Request.First()
	subnet, _ := o.gateway(o.m.PodIP)
	if first.In != sent.Out || first.Source.Addr() != sent.Source.Addr() || !subnet.Contains(first.Source.Addr()) || bridgesCallNetfilter(o.m.family()) {
		return Step{}
	}
	return suspect("", "none passed this node", verdictf(Unreachable, "the client %s is on the pod's own link, %s, and was not masqueraded, so the pod answers it directly, from the wrong address",
		first.Source.Addr(), o.name(sent.Out)).advise(`set "snat" to true in the network, and recreate the pod`))
}
