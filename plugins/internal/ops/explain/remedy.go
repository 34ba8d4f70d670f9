package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const repairCommand = "portmap-shim repair"

// crossing is where a packet of the connection was when it was dropped.
type crossing struct {
	hook  trace.Hook
	reply bool
	// beforeNAT is true where a request still has the host port.
	beforeNAT bool
}

// allow says how to let a connection past a rule, with the tool that owns the rule.
func (c *Checker) allow(ctx context.Context, r rule, m Mapping, at crossing) Remedy {
	for _, remedy := range []func(context.Context, rule, Mapping, crossing) Remedy{c.allowOurs, c.allowInUfw, c.allowInFirewalld} {
		if remedy := remedy(ctx, r, m, at); remedy.Advice != "" {
			return remedy
		}
	}
	const advice = "if this traffic should pass, accept it there, and add the same rule to the configuration that the firewall is loaded from"
	if r.Store == hostport.Nftables {
		return Remedy{advice, []string{nftAccept(r, nftMatch(r, m, at))}}
	}
	return Remedy{advice, []string{c.iptablesAccept(ctx, r, iptablesMatch(r, m, at))}}
}

// AllowAll says how to let the mappings past a forward policy.
func (c *Checker) AllowAll(ctx context.Context, chain Chain, mappings []Mapping) Remedy {
	const advice = "accept connections that were translated, and add the same rule to the configuration that the firewall is loaded from"
	switch policy := (rule{Chain: chain}); {
	case chain.Store == hostport.Nftables:
		return Remedy{advice, []string{nftAccept(policy, "ct status dnat")}}
	case !c.hasUfw(ctx, chain):
		return Remedy{advice, []string{c.iptablesAccept(ctx, policy, "-m conntrack --ctstate DNAT")}}
	case len(mappings) == 1 && mappings[0].PodIP.IsValid() && mappings[0].Count == 1:
		return c.allowInUfw(ctx, policy, mappings[0], crossing{hook: trace.Forward})
	}
	subnet := "SUBNET"
	if gateway, found := c.gateway(mappings[0].PodIP); found {
		subnet = gateway.Masked().String()
	}
	return Remedy{"ufw owns this chain; `portmap-shim explain PORT` gives a rule for one port, and this one lets other machines reach all the pods", []string{"ufw route allow to " + subnet}}
}

func (c *Checker) iptablesAccept(ctx context.Context, r rule, match string) string {
	place := "-A " + shellWord(r.Name)
	if r.number > 0 {
		place = fmt.Sprintf("-I %s %d", shellWord(r.Name), r.number)
	}
	return fmt.Sprintf("%s %s %s -j ACCEPT", c.iptables(ctx, r.Chain), place, match)
}

func nftAccept(r rule, match string) string {
	if r.number == 0 {
		return fmt.Sprintf("nft add rule %s %s accept", r.nftWords(), match)
	}
	return fmt.Sprintf("nft insert rule %s position %d %s accept", r.nftWords(), r.Handle, match)
}

// iptablesMatch goes by conntrack where it can, which covers the replies too and outlasts the pod's address.
func iptablesMatch(r rule, m Mapping, at crossing) string {
	switch {
	case r.Table == "raw" && at.reply:
		return fmt.Sprintf("-s %s -p %s --sport %d", m.PodIP, m.Protocol, m.ContainerPort)
	case at.beforeNAT && !at.reply:
		return fmt.Sprintf("-p %s --dport %d", m.Protocol, m.HostPort)
	}
	return fmt.Sprintf("-p %s -m conntrack --ctstate DNAT --ctorigdstport %d", m.Protocol, m.HostPort)
}

func nftMatch(r rule, m Mapping, at crossing) string {
	ip := "ip"
	if m.PodIP.Is6() {
		ip = "ip6"
	}
	hasConntrack := r.Family == netfilter.IPv4 || r.Family == netfilter.IPv6 || r.Family == netfilter.Inet
	switch {
	case at.beforeNAT && !at.reply:
		return fmt.Sprintf("%s dport %d", m.Protocol, m.HostPort)
	case at.reply && (at.beforeNAT || !hasConntrack):
		return fmt.Sprintf("%s saddr %s %s sport %d", ip, m.PodIP, m.Protocol, m.ContainerPort)
	case !hasConntrack:
		return fmt.Sprintf("%s daddr %s %s dport %d", ip, m.PodIP, m.Protocol, m.ContainerPort)
	}
	return fmt.Sprintf("ct status dnat meta l4proto %s ct original proto-dst %d", m.Protocol, m.HostPort)
}

// allowOurs is for the rules of portmap-shim that drop.
func (c *Checker) allowOurs(_ context.Context, r rule, _ Mapping, _ crossing) Remedy {
	switch {
	case strings.Contains(r.Comment, "loopback guard") || r.Name == "loopback_guard":
		return Remedy{Advice: "none is needed: this rule keeps pods away from the node's 127.0.0.0/8; connect to another address"}
	case r.Table == "portmap_shim_fence":
		return Remedy{"this rule fences off a deleted pod; fix what `portmap-shim doctor` says of its teardown, then run", []string{repairCommand}}
	}
	return Remedy{}
}

// hasChain reports whether the chain's table has one of the other chains.
func (c *Checker) hasChain(ctx context.Context, chain Chain, others ...string) bool {
	table, err := c.table(ctx, chain)
	return err == nil && slices.ContainsFunc(others, func(other string) bool {
		has, _ := table.Has(other)
		return has
	})
}
