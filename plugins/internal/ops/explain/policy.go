package explain

import (
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// policy is a forward chain that drops whatever its rules do not accept.
type policy struct {
	Chain
	table netfilter.Table
	// chains are those of its table that were read so far.
	chains map[string][]rule
}

func (c *Checker) dropPolicies(ctx context.Context, family xtables.Family) []*policy {
	policies, known := c.policies[family]
	if known {
		return policies
	}
	chains := []Chain{{hostport.Legacy, family, "filter", "FORWARD"}}
	for _, base := range c.baseChains(family) {
		if base.hook == unix.NF_INET_FORWARD && base.drops {
			chains = append(chains, base.Chain)
		}
	}
	for _, chain := range chains {
		if table, err := c.table(ctx, chain); err == nil {
			if drops, _ := table.DropsByDefault(chain.Name); drops {
				policies = append(policies, &policy{chain, table, map[string][]rule{}})
			}
		}
	}
	c.policies[family] = policies
	return policies
}

// Block is a forward chain whose policy drops new connections to a pod.
type Block struct {
	Chain
	// Partial is true if a rule accepts certain clients, or packets with a mark.
	Partial bool
}

// Blocks returns the forward chains whose policy drops, and in which no rule can
// accept a connection from another machine. It does not look for rules that drop:
// whether a packet gets to one is for the kernel to say.
func (c *Checker) Blocks(ctx context.Context, m Mapping) (blocks []Block) {
	policies := c.dropPolicies(ctx, m.family())
	if len(policies) == 0 || m.HostIP.IsLoopback() {
		return nil
	}
	route, _ := routeTo(m.PodIP, nil)
	uplinks := c.uplinksOf(m)
	pods, found := c.gateway(m.PodIP)
	if !found {
		pods = hostport.Only(m.PodIP)
	}
	p := packet{
		protocol: m.Protocol, dest: m.target(), in: linkNames(uplinks), out: c.name(route.LinkIndex),
		states: netfilter.StateNew | netfilter.StateDNAT,
	}
	for _, policy := range policies {
		search := acceptSearch{policy: policy, packet: p, pods: pods, uplinks: uplinks, visited: map[string]bool{}}
		if !search.finds(ctx, policy.Name, false) {
			blocks = append(blocks, Block{policy.Chain, search.partial})
		}
	}
	return blocks
}

// serviceMark is the one that kube-proxy sets and accepts, for Services alone.
const serviceMark = 0x4000

// acceptSearch looks below a chain for a rule that may accept a packet.
type acceptSearch struct {
	*policy
	packet packet
	// pods is the pod's subnet, where no other machine is.
	pods    netip.Prefix
	uplinks []uplink
	visited map[string]bool
	// marked is true once a rule may have marked the packet, as Calico does before it accepts.
	marked  bool
	partial bool
}

// finds notes a rule as partial, and looks on, if it or a jump to it is for only a few clients.
func (s *acceptSearch) finds(ctx context.Context, name string, few bool) bool {
	if s.visited[name] {
		return false
	}
	s.visited[name] = true
	defer delete(s.visited, name)
	for _, r := range s.rules(ctx, name) {
		fromPods := r.Source.Overlaps(s.pods) && r.Source.Bits() >= s.pods.Bits()
		if fromPods && !s.admitsNeighbours(r.Source) || r.MarkBits == serviceMark && !s.marked || !s.packet.mayMatch(r.Match) {
			continue
		}
		few := few || !s.admitsNeighbours(r.Source) || r.MarkBits != 0 && !s.marked
		switch r.Target {
		case netfilter.Accept, netfilter.Queue:
			if s.partial = true; !few {
				return true
			}
		case netfilter.Mark:
			s.marked = true
		default:
			if s.finds(ctx, r.Target, few) {
				return true
			}
		}
	}
	return false
}

// admitsNeighbours reports whether a source match covers the machines next to the node.
func (s *acceptSearch) admitsNeighbours(source netip.Prefix) bool {
	return !source.IsValid() || slices.ContainsFunc(s.uplinks, func(u uplink) bool { return source.Contains(u.Addr()) })
}

func (p *policy) rules(ctx context.Context, name string) []rule {
	rules, known := p.chains[name]
	if !known && name != "" {
		rules = rulesOf(ctx, p.table, Chain{p.Store, p.Family, p.Table, name})
		p.chains[name] = rules
	}
	return rules
}

func (c *Checker) checkPolicies(ctx context.Context, m Mapping) Step {
	const name = "policy"
	blocks := c.Blocks(ctx, m)
	if len(blocks) == 0 {
		return pass(name, "no forward policy is sure to drop it")
	}
	i := slices.IndexFunc(blocks, func(b Block) bool { return !b.Partial })
	if i < 0 {
		return note(name, "the policy of "+blocks[0].Name+" drops all but certain clients")
	}
	r := rule{Chain: blocks[i].Chain, Rule: netfilter.Rule{Target: netfilter.Drop}}
	verdict := verdictf(Dropped, "no rule accepts a new connection from another machine to %s, so it is dropped by %s", m.target(), r)
	verdict.Rules, verdict.Remedy = []string{c.text(ctx, r)}, c.allow(ctx, r, m, crossing{hook: trace.Forward})
	return suspect(name, "dropped by "+r.brief(), verdict)
}
