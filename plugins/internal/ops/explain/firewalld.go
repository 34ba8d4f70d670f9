package explain

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const firewalldTable = "firewalld"

// hasFirewalld looks for firewalld's rules, with either of its back ends.
func (c *Checker) hasFirewalld(ctx context.Context, near Chain) bool {
	near.Table = "filter"
	return c.hasChain(ctx, Chain{hostport.Nftables, netfilter.Inet, firewalldTable, ""}, "filter_FORWARD") ||
		near.Store != hostport.Nftables && c.hasChain(ctx, near, "FORWARD_direct")
}

func (c *Checker) allowInFirewalld(ctx context.Context, r rule, m Mapping, at crossing) Remedy {
	switch {
	case !c.hasFirewalld(ctx, r.Chain):
		return Remedy{}
	case r.Table == firewalldTable+"_policy_drop", r.number == 0 && r.Table == "raw" && c.askFirewalld(ctx, "--query-panic") != "":
		return Remedy{"firewalld is in panic mode, and drops everything", []string{"firewall-cmd --panic-off"}}
	case r.Table == firewalldTable && r.States == netfilter.StateDNAT:
		return Remedy{"firewalld refuses ports that it does not forward itself; set StrictForwardPorts=no in /etc/firewalld/firewalld.conf, then run",
			[]string{"firewall-cmd --reload", repairCommand}}
	case r.Table == firewalldTable && at.hook == trace.Prerouting:
		return Remedy{"firewalld finds no route back to the client by the interface that it came in by; add one, or turn off IPv6_rpfilter in /etc/firewalld/firewalld.conf and run",
			[]string{"firewall-cmd --reload", repairCommand}}
	case r.Table == firewalldTable && at.hook == trace.Forward:
		return firewalldPolicy(m)
	}
	place, priority, _, found := c.directRule(ctx, r)
	if !found {
		return Remedy{}
	}
	return Remedy{"this is a direct rule of firewalld's; if this traffic should pass, add one ahead of it",
		nowAndPermanently(fmt.Sprintf("--direct --add-rule %s %d %s -j ACCEPT", place, priority-1, iptablesMatch(r, m, at)))}
}

// firewalldPolicy is a policy and not --add-port, which opens only the node's own sockets.
func firewalldPolicy(m Mapping) Remedy {
	name := fmt.Sprintf("port-%d-%s%s", m.HostPort, m.Protocol, map[bool]string{true: "6"}[m.PodIP.Is6()])
	policy := "firewall-cmd --permanent --policy " + name
	return Remedy{"firewalld owns this chain, and sees the pod's address and port, so --add-port does not help. Allow them in a policy", []string{
		"firewall-cmd --permanent --new-policy " + name,
		policy + " --set-priority -32000",
		policy + " --add-ingress-zone ANY",
		policy + " --add-egress-zone ANY",
		fmt.Sprintf("%s --add-rich-rule 'rule family=%s destination address=%s port port=%d protocol=%s accept'",
			policy, strings.ToLower(m.family().String()), m.PodIP, m.ContainerPort, m.Protocol),
		"firewall-cmd --reload", repairCommand,
	}}
}

// directRule asks firewalld which of its direct rules this is. It lists them as
// they were typed, so one fits if iptables prints all of its words.
func (c *Checker) directRule(ctx context.Context, r rule) (place string, priority int, words string, found bool) {
	if r.Store == hostport.Nftables || r.number == 0 {
		return "", 0, "", false
	}
	family := map[netfilter.Family]string{netfilter.IPv4: "ipv4", netfilter.IPv6: "ipv6"}[r.Family]
	place = fmt.Sprintf("%s %s %s", family, r.Table, shellWord(strings.TrimSuffix(r.Name, "_direct")))
	printed := strings.Fields(strings.NewReplacer("/32 ", " ", "/128 ", " ", `"`, "").Replace(c.text(ctx, r)))
	for line := range strings.Lines(c.askFirewalld(ctx, "--direct", "--get-all-rules")) {
		rest, here := strings.CutPrefix(strings.TrimSpace(line), place+" ")
		number, words, _ := strings.Cut(rest, " ")
		typed := strings.Fields(strings.NewReplacer("/32 ", " ", "/128 ", " ", "'", "").Replace(words))
		priority, err := strconv.Atoi(number)
		if here && err == nil && !slices.ContainsFunc(typed, func(word string) bool { return !slices.Contains(printed, word) }) {
			return place, priority, words, true
		}
	}
	return "", 0, "", false
}

// askFirewalld returns what the host's firewall-cmd prints; nothing if it fails.
func (c *Checker) askFirewalld(ctx context.Context, args ...string) string {
	var result proc.Result
	err := c.node.Host.Do(func() (err error) {
		result, err = proc.Run(ctx, proc.Command{Path: "/usr/bin/firewall-cmd", Args: args, Env: proc.ToolEnvironment(c.node.Host != mountns.Here())})
		return err
	})
	if err != nil || result.Status != 0 {
		return ""
	}
	return string(result.Stdout)
}

func nowAndPermanently(options string) []string {
	return []string{"firewall-cmd " + options, "firewall-cmd --permanent " + options}
}

// undivertInFirewalld says how to remove a NAT rule of firewalld's.
func (c *Checker) undivertInFirewalld(ctx context.Context, r rule, m Mapping) Remedy {
	if !c.hasFirewalld(ctx, r.Chain) {
		return Remedy{}
	}
	const advice = "firewalld owns this rule; give the pod another host port, or remove the rule"
	if place, priority, words, found := c.directRule(ctx, r); found {
		return Remedy{advice, nowAndPermanently(fmt.Sprintf("--direct --remove-rule %s %d %s", place, priority, words))}
	}
	zone, inZone := strings.CutPrefix(strings.TrimPrefix(r.Name, "nat_"), "PRE_")
	zone, allows := strings.CutSuffix(zone, "_allow")
	if !inZone || !allows {
		return Remedy{}
	}
	for forward := range strings.FieldsSeq(c.askFirewalld(ctx, "--zone", zone, "--list-forward-ports")) {
		if strings.HasPrefix(forward, fmt.Sprintf("port=%d:proto=%s:", m.HostPort, m.Protocol)) {
			return Remedy{advice, nowAndPermanently(fmt.Sprintf("--zone %s --remove-forward-port %s", shellWord(zone), shellWord(forward)))}
		}
	}
	return Remedy{advice + ", which this lists", []string{"firewall-cmd --list-all-zones"}}
}
