package explain

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// sendsTo reports whether a rule is a NAT rule that may give a packet that destination.
func sendsTo(r netfilter.Rule, to netip.AddrPort) bool {
	switch r.Target {
	case netfilter.DNAT:
		return (!r.To.Addr().IsValid() || r.To.Addr().IsUnspecified() || r.To.Addr() == to.Addr()) && (r.To.Port() == 0 || r.To.Port() == to.Port())
	case netfilter.Redirect:
		return isLocal(to.Addr())
	}
	return r.Target == "NETMAP"
}

// findNAT is for a flow that is known to have been translated, though no trace
// saw the rule. It names a rule only if no other could have done it.
func (c *Checker) findNAT(ctx context.Context, request packet, to netip.AddrPort, hook trace.Hook) (found rule, ok bool) {
	family := xtables.FamilyOf(to.Addr())
	chains := []Chain{{hostport.Legacy, family, "nat", builtInChain(hook)}}
	for _, base := range c.baseChains(family) {
		if base.nat && base.hook == uint64(hook) {
			chains = append(chains, base.Chain)
		}
	}
	var candidates []rule
	for _, start := range chains {
		table, err := c.table(ctx, start)
		reached := []Chain{start}
		for i := 0; err == nil && i < len(reached); i++ {
			for _, r := range rulesOf(ctx, table, reached[i]) {
				switch next := (Chain{start.Store, start.Family, start.Table, r.Target}); {
				case !request.mayMatch(r.Match):
				case sendsTo(r.Rule, to):
					candidates = append(candidates, r)
				case r.Target != "" && !slices.Contains(reached, next):
					reached = append(reached, next)
				}
			}
		}
	}
	if len(candidates) != 1 {
		return rule{}, false
	}
	return candidates[0], true
}

func builtInChain(hook trace.Hook) string { return strings.ToUpper(hook.String()) }

// diverted is the verdict on a rule that takes a connection before the pod's rules see it.
func (c *Checker) diverted(ctx context.Context, m Mapping, r rule, what string, asked, to netip.AddrPort) *Verdict {
	verdict := verdictf(Diverted, "%s to %s was sent to %s, and not to %s, by %s", what, asked, to, m.Owner, r)
	if asked == to {
		verdict = verdictf(Diverted, "%s to %s was not translated for %s, because of %s", what, asked, m.Owner, r)
	}
	verdict.Rules = []string{c.text(ctx, r)}
	if strings.HasPrefix(r.Name, "KUBE-") || r.Table == "kube-proxy" {
		return verdict.advise("a Service has this port as a node port or on an external IP, and Services come first; give the Service or the pod another port. To find the Service",
			fmt.Sprint("kubectl get services -A | grep -w ", m.HostPort))
	}
	if r.Name == "DOCKER" {
		return verdict.advise("a Docker container publishes this port; give it or the pod another. To find the container",
			fmt.Sprint("docker ps --filter publish=", m.HostPort))
	}
	if verdict.Remedy = c.undivertInFirewalld(ctx, r, m); verdict.Remedy.Advice != "" {
		return verdict
	}
	const advice = "give the pod another host port, or delete the rule, also from the configuration that it is loaded from"
	if r.Store == hostport.Nftables {
		return verdict.advise(advice, fmt.Sprintf("nft delete rule %s handle %d", r.nftWords(), r.Handle))
	}
	return verdict.advise(advice, fmt.Sprintf("%s -D %s %d", c.iptables(ctx, r.Chain), shellWord(r.Name), r.number))
}
