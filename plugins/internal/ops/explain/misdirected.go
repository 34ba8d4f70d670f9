package explain

import (
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// misdirected explains a request that left NAT for somewhere else than the pod.
func (o observation) misdirected(ctx context.Context, translated trace.Event) Step {
	const name = "nat"
	first, to := o.Request.First(), translated.Dest
	what, detail := fmt.Sprint("the request from ", first.Source), fmt.Sprint("to ", to)
	if to == first.Dest {
		detail = "not translated"
	}
	candidates := o.natCandidates(ctx, translated)
	switch {
	case len(candidates) == 1:
		return fail(name, detail+", by "+candidates[0].brief(), o.diverted(ctx, o.m, candidates[0], what, first.Dest, to))
	case len(candidates) > 1:
		return suspect(name, detail, o.oneOf(ctx, verdictf(Diverted,
			"%s went to %s and not to %s. Other traffic moved legacy's counters too, so the evidence is not conclusive: it was one of these rules", what, to, o.m.Owner), candidates))
	case to == first.Dest && o.m.conditional && !o.Request.Untracked:
		return fail(name, detail, verdictf(NoMapping, "%s is mapped only under its network's conditions, and %s %s did not meet them", o.m.host(), what, o.origin()).
			advise(`change "conditionsV4" or "conditionsV6" in the network's configuration, and recreate the pod`))
	case o.Request.KnownFlow:
		return fail(name, detail+", by an old conntrack entry", verdictf(Diverted,
			"%s belongs to a flow that is older than the rules of %s, and conntrack keeps sending it to %s", what, o.m.Owner, to).
			advise("delete the port's conntrack entries", fmt.Sprintf("conntrack -D -f %s -p %s --orig-port-dst %d", map[bool]string{true: "ipv4", false: "ipv6"}[to.Addr().Is4()], o.m.Protocol, o.m.HostPort)))
	case o.Request.Untracked:
		return fail(name, detail, verdictf(Diverted, "a notrack rule exempts %s from conntrack, and so from NAT; the rule was not found", what).
			advise("remove the port from the notrack rules at the prerouting hook"))
	}
	return suspect(name, detail, verdictf(Unknown, "%s was last seen leaving the nat chains for %s, and no rule is known to have kept it from %s", what, to, o.m.Owner).
		advise("see whether the pod's rules are whole", "portmap-shim doctor"))
}

// natCandidates returns the rules that may have kept the request from the pod's.
func (o observation) natCandidates(ctx context.Context, translated trace.Event) []rule {
	first, to := o.Request.First(), translated.Dest
	// The NAT rules saw the request as it came.
	before := translated
	before.Dest = first.Dest

	table, does := "nat", func(r rule) bool { return sendsTo(r.Rule, to) }
	switch {
	case o.Request.Untracked:
		table, does = "raw", func(r rule) bool { return r.Target == netfilter.NoTrack }
	case to == first.Dest:
		does = o.skipsHostPorts
	}
	if o.Request.KnownFlow {
		if r, found := o.findNAT(ctx, o.packetAt(before, netfilter.StateNew), to, before.Checkpoint.Hook); found && to != first.Dest {
			return []rule{r}
		}
		return nil
	}
	for _, e := range o.Request.Events {
		early := e.Checkpoint.Hook == before.Checkpoint.Hook && e.Dest == first.Dest
		if early && e.Handle != 0 && (e.Action == trace.Accept || e.Action == trace.Return || o.Request.Untracked) {
			if r := o.ruleOf(ctx, e); does(r) {
				return []rule{r}
			}
		}
	}
	return o.legacyCandidates(o.Connection, before, netfilter.StateNew, table, does)
}

// skipsHostPorts reports whether a rule, if it matches, ends the way through the table that has the pod's rules.
func (o observation) skipsHostPorts(r rule) bool {
	table := "nat"
	if o.m.Store == hostport.Nftables {
		table = "cni_hostport"
	}
	onTheWay := []string{"PREROUTING", "OUTPUT", "CNI-HOSTPORT-DNAT", "prerouting", "output", "hostports_all", "hostports"}
	return r.Store == o.m.Store && r.Table == table && r.number > 0 &&
		(r.Target == netfilter.Accept || r.Target == netfilter.Return && slices.Contains(onTheWay, r.Name))
}
