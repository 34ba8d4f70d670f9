package explain

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// stopped explains a packet that did not get through the node.
func (o observation) stopped(ctx context.Context, p *trace.Packet) Step {
	name, last := "request", p.Last()
	if p == &o.Reply {
		name = "reply"
	}
	if drop, dropped := p.DroppedBy(); dropped {
		return o.dropped(ctx, name, p, o.ruleOf(ctx, drop))
	}
	if n := len(p.Events); n > 0 && (p.Events[n-1].Action == trace.Queue || p.Events[n-1].Action == trace.Stolen) && p.Events[n-1].Checkpoint == last.Checkpoint {
		return o.handedOver(ctx, name, o.ruleOf(ctx, p.Events[n-1]))
	}
	switch {
	case last.Checkpoint.Stage == trace.Before:
		return o.stoppedInLegacy(ctx, name, p)
	case last.Checkpoint == trace.Checkpoint{Hook: trace.Prerouting, Stage: trace.Last}:
		if step := o.unrouted(last); step.Status == Fail {
			return proven(name, step)
		}
	case last.Checkpoint.Table == "raw" && conntrackIsFull():
		return fail(name, "conntrack's table is full", verdictf(Dropped, "the %s was dropped by conntrack, whose table has reached net.netfilter.nf_conntrack_max", name).
			advise("raise that limit, or find what opens so many connections"))
	}
	return o.lost(name, last)
}

func (o observation) lost(name string, last trace.Event) Step {
	place := fmt.Sprintf("the %s hook", last.Checkpoint.Hook)
	if last.Checkpoint.Table != "" {
		place += fmt.Sprintf(", %s the priority of table %s", last.Checkpoint.Stage, last.Checkpoint.Table)
	}
	return fail(name, fmt.Sprint("last seen at ", last.Checkpoint.Hook), verdictf(Unknown, "the %s from %s to %s was last seen at %s, and no rule is known to have stopped it", name, last.Source, last.Dest, place).
		advise("look at what else takes packets there: routing rules, IPsec, IPVS, ebtables or a BPF program"))
}

func conntrackIsFull() bool {
	read := func(name string) int {
		text, _ := sysctl.Sysctl("net.netfilter.nf_conntrack_" + name)
		number, _ := strconv.Atoi(text)
		return number
	}
	return read("max") > 0 && read("count") >= read("max")*99/100
}

// unrouted explains a packet that passed prerouting and reached no other hook.
func (o observation) unrouted(last trace.Event) Step {
	in, source, dest := o.name(last.In), last.Source.Addr(), last.Dest.Addr()
	if source == dest && o.pod.Has(dest) {
		if step, off := o.checkHairpin(o.m, o.pod); off {
			return step
		}
	}
	if verdict := forwardingOff(o.m.family(), in); verdict != nil && !isLocal(dest) {
		return suspect("", "forwarding is off on "+in, verdict)
	}
	_, err := routeTo(dest, &netlink.RouteGetOptions{IifIndex: last.In, SrcAddr: source.AsSlice(), Mark: last.Mark})
	if err == nil {
		return Step{}
	}
	unfiltered := dest.Is6() || sysctlIs(linkSysctl(in, "rp_filter"), "0") && sysctlIs(linkSysctl("all", "rp_filter"), "0")
	if _, plain := routeTo(dest, nil); plain == nil && !unfiltered {
		if back, err := routeTo(source, nil); err != nil || back.LinkIndex != last.In {
			return suspect("", fmt.Sprintf("no route back to %s by %s", source, in), verdictf(Unreachable,
				"the node has no route back to %s by %s, where the packet came in, so the reverse path filter (%s) drops it", source, in, linkSysctl(in, "rp_filter")).
				advise("add that route, or set the filter to 2 if the client is reached by another interface"))
		}
	}
	if step := o.CheckRoute(o.m, o.pod); dest == o.m.PodIP && step.Status == Fail {
		return step
	}
	return suspect("", fmt.Sprint("no route to ", dest), verdictf(Unreachable, "the node has no route to %s for a packet from %s on %s: %v", dest, source, in, err).
		advise("add the route, or correct the routing rule that hides it; to ask the kernel again", fmt.Sprintf("ip route get %s from %s iif %s", dest, source, shellWord(in))))
}

func (o observation) stoppedInLegacy(ctx context.Context, name string, p *trace.Packet) Step {
	last := p.Last()
	candidates := o.legacyCandidates(o.Connection, last, o.states(p), last.Checkpoint.Table, func(r rule) bool {
		return slices.Contains([]string{netfilter.Drop, netfilter.Reject, netfilter.Queue, "TARPIT", "SYNPROXY"}, r.Target)
	})
	switch {
	case len(candidates) == 0:
		step := o.lost(name, last)
		step.certain = false
		return step
	case len(candidates) > 1:
		verdict := verdictf(Dropped, "the %s was dropped at %s in table %s of %s. Other traffic moved the counters too, so the evidence is not conclusive: it was one of these rules",
			name, last.Checkpoint.Hook, last.Checkpoint.Table, candidates[0].longCommand())
		return suspect(name, "dropped in legacy's table "+last.Checkpoint.Table, o.oneOf(ctx, verdict, candidates))
	case candidates[0].Target == netfilter.Drop || candidates[0].Target == netfilter.Reject:
		return o.dropped(ctx, name, p, candidates[0])
	}
	return o.handedOver(ctx, name, candidates[0])
}

func (o observation) oneOf(ctx context.Context, verdict *Verdict, candidates []rule) *Verdict {
	for _, r := range candidates {
		verdict.Rules = append(verdict.Rules, o.text(ctx, r))
	}
	return verdict.advise(fmt.Sprintf("see which of them matches the client, %s, or trace again when the node is quieter", o.Request.First().Source.Addr()))
}

// states are those that conntrack gives a packet at its last checkpoint.
func (o observation) states(p *trace.Packet) netfilter.States {
	states := netfilter.StateNew
	if p == &o.Reply {
		states = netfilter.StateEstablished
	} else if p.KnownFlow && o.m.Protocol != hostport.TCP {
		states |= netfilter.StateEstablished
	}
	if translated, ok := o.Request.Translated(); ok && translated.Dest != o.Request.First().Dest {
		states |= netfilter.StateDNAT
	}
	return states
}

func (o observation) dropped(ctx context.Context, name string, p *trace.Packet, r rule) Step {
	last := p.Last()
	_, translated := p.Translated()
	verdict := verdictf(Dropped, "the %s from %s to %s was dropped by %s", name, last.Source, last.Dest, r)
	verdict.Rules = []string{o.text(ctx, r)}
	verdict.Remedy = o.allow(ctx, r, o.m, crossing{last.Checkpoint.Hook, p == &o.Reply, !translated})
	return fail(name, "dropped by "+r.brief(), verdict)
}

func (o observation) handedOver(ctx context.Context, name string, r rule) Step {
	verdict := verdictf(Unknown, "the %s was last seen at %s, which took it out of netfilter", name, r)
	verdict.Rules = []string{o.text(ctx, r)}
	return fail(name, "taken by "+r.brief(), verdict.advise("see the log of the program that this rule belongs to"))
}

// ruleOf looks up the rule that an event names by its handle.
func (o observation) ruleOf(ctx context.Context, e trace.Event) rule {
	chain := o.nftChain(e.Family, e.Table, e.Chain)
	if e.Handle == 0 {
		return rule{Chain: chain, Rule: netfilter.Rule{Target: netfilter.Drop}}
	}
	rules := rulesOf(ctx, o.nft(e.Family, e.Table), chain)
	for _, r := range rules {
		if r.Handle == e.Handle {
			return r
		}
	}
	// It was deleted since, so it has no place among the others.
	return rule{chain, netfilter.Rule{Handle: e.Handle}, len(rules) + 1}
}
