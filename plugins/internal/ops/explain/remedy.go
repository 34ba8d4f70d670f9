package explain

import (
	"fmt"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const (
	repairCommand = "portmap-shim repair"
	fenceTable    = "portmap_shim_fence"
)

// allow quotes a rule, and says how to let a connection past it with the tool that owns the rule.
func (m *mapping) allow(step Step, r meeting) Step {
	step = m.quote(step, r.rule)
	if cured := m.allowInFirewalld(step, r); cured.Advice != "" {
		return cured
	}
	step = step.advise("if this traffic should pass, accept it there, and in the configuration that the firewall is loaded from")
	iptablesMatch, nftMatch := m.matches(r)
	switch {
	case r.table == fenceTable:
		return step.advise("this rule fences off a deleted pod; fix what `portmap-shim doctor` says of its teardown")
	case r.hook == trace.Forward && m.isUfw(r.rule):
		return m.allowInUfw(step, r)
	case r.store != hostport.Nftables && r.Number == 0:
		return step.run(m.iptables(r.chain)+" -A %s "+iptablesMatch+" -j ACCEPT", r.name)
	case r.store != hostport.Nftables:
		return step.run(m.iptables(r.chain)+" -I %s %d "+iptablesMatch+" -j ACCEPT", r.name, r.Number)
	case r.Number == 0:
		return step.run("nft add rule %s %s %s "+nftMatch+" accept", nftFamily(r.family), r.table, r.name)
	}
	return step.run("nft insert rule %s %s %s position %d "+nftMatch+" accept",
		nftFamily(r.family), r.table, r.name, r.Handle)
}

// matches select the connection. They go by conntrack where they can, which covers the
// replies too and outlasts the pod's address. With no client in mind they serve every host port.
func (m *mapping) matches(r meeting) (iptables, nft string) {
	hasConntrack := r.family == m.family || r.family == netfilter.Inet
	both := func(iptables, nft string, args ...any) (string, string) {
		return fmt.Sprintf(iptables, args...), fmt.Sprintf(nft, args...)
	}
	switch {
	case !r.at.source.IsValid():
		return "-m conntrack --ctstate DNAT", "ct status dnat"
	case r.at.states&netfilter.StateDNAT != 0 && hasConntrack:
		return both("-p %s -m conntrack --ctstate DNAT --ctorigdstport %d",
			"ct status dnat meta l4proto %s ct original proto-dst %d", m.Protocol, m.HostPort)
	case r.at.source == m.PodIP && r.reply:
		return both("-s %[2]s -p %s --sport %d", "%s saddr %s %s sport %d",
			nftFamily(m.family), m.PodIP, m.Protocol, m.ContainerPort)
	case r.reply:
		return "", fmt.Sprintf("%s sport %d", m.Protocol, m.HostPort) // only nftables sees a packet this late
	}
	return both("-p %s --dport %d", "%s dport %d", m.Protocol, r.at.dest.Port())
}

// isUfw reports whether an active ufw owns a rule, or the policy behind its rules.
func (c *Checker) isUfw(r rule) bool {
	active := c.rules(r.named("ufw-before-forward")) != nil || c.rules(r.named("ufw6-before-forward")) != nil
	return active && (r.Number == 0 || strings.HasPrefix(r.name, "ufw"))
}

// allowInUfw names the pod's address and port, because ufw sees a connection after its DNAT.
func (m *mapping) allowInUfw(step Step, r meeting) Step {
	step = step.advise("ufw owns this chain, and sees the pod's address and port. Name the pods' subnet for a rule that outlasts this pod")
	switch {
	case strings.Contains(r.name, "-before-") || r.reply:
		return step.advise("ufw loads this chain from before.rules or before6.rules in /etc/ufw; change it there, and run `ufw reload`")
	case !m.PodIP.IsValid():
		return step.advise("ufw owns this chain; run `ufw route allow to SUBNET` with the pods' subnet")
	case m.Protocol == hostport.SCTP || m.Count > 1: // ufw knows no SCTP
		return step.run("ufw route prepend allow to %s", m.PodIP)
	case r.Out == "" && strings.Contains(r.name, "-user-"):
		// ufw skips a rule that differs from an existing one only in its action.
		return step.run("ufw route prepend allow out on %s proto %s to %s port %d",
			m.out, m.Protocol, m.PodIP, m.ContainerPort)
	}
	return step.run("ufw route prepend allow proto %s to %s port %d", m.Protocol, m.PodIP, m.ContainerPort)
}
