package explain

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

const (
	firewalldTable  = "firewalld"
	policy          = "firewall-cmd --permanent --policy %s"
	reloadFirewalld = "firewall-cmd --reload"
)

// zoneChain has a zone's forward ports. Under another name the remedy for one is a plain deletion.
var zoneChain = regexp.MustCompile(`^(?:nat_)?PRE_(.*)_allow$`)

// hasFirewalld goes by the names that firewalld documents: its table, or with iptables its chains for direct rules.
func (c *Checker) hasFirewalld(near chain) bool {
	near.table, near.name = "filter", "FORWARD"
	return slices.ContainsFunc(c.bases, func(base baseChain) bool { return base.table == firewalldTable }) ||
		slices.ContainsFunc(c.rules(near), func(r rule) bool { return r.has("FORWARD_direct") })
}

// allowInFirewalld gives no advice on a rule that is not firewalld's.
func (m *mapping) allowInFirewalld(step Step, r meeting) Step {
	inIptables := r.store != hostport.Nftables && m.hasFirewalld(r.chain)
	family, builtIn := strings.ToLower(m.family.String()), builtInChain(r.hook)
	turnOff := func(setting, what string) Step {
		return step.advise("with %s, firewalld %s; turn that off", setting, what).
			run("sed -i 's/^%s=.*/%[1]s=no/' /etc/firewalld/firewalld.conf", setting).
			run(reloadFirewalld).
			run(repairCommand)
	}
	switch {
	case r.table == firewalldTable+"_policy_drop", inIptables && r.Number == 0 && r.table == "raw":
		return step.advise("firewalld is in panic mode, and drops everything").run("firewall-cmd --panic-off")
	case inIptables && strings.TrimSuffix(r.name, "_direct") == builtIn:
		match, _ := m.matches(r)
		direct := "--direct --add-rule %s %s %s -1000 " + match + " -j ACCEPT"
		return step.advise("firewalld runs here; if this traffic should pass, add a direct rule ahead of this one").
			run("firewall-cmd "+direct, family, r.table, builtIn).
			run("firewall-cmd --permanent "+direct, family, r.table, builtIn)
	case r.table != firewalldTable:
	case r.hook == trace.Prerouting:
		return turnOff("IPv6_rpfilter", "wants a route back to the client by the link that it came in by")
	case m.isOnlyForTranslated(r):
		return turnOff("StrictForwardPorts", "refuses each port that it does not forward itself")
	case r.hook == trace.Forward && m.PodIP.IsValid():
		name := fmt.Sprintf("p%d-%s-%s", m.HostPort, m.Protocol, family)
		return step.advise("firewalld sees the pod's address and port, so --add-port does not help. Allow them in a policy").
			run("firewall-cmd --permanent --new-policy %s", name).
			run(policy+" --set-priority -32000", name).
			run(policy+" --add-ingress-zone ANY", name).
			run(policy+" --add-egress-zone ANY", name).
			run(policy+" --add-rich-rule 'rule family=%s destination address=%s port port=%s protocol=%s accept'",
				name, family, m.PodIP, hostport.Span(m.ContainerPort, m.Count), m.Protocol).
			run(reloadFirewalld).
			run(repairCommand)
	}
	return step
}

// isOnlyForTranslated reports whether a rule, or a base chain's jump to its chain, selects translated connections.
func (c *Checker) isOnlyForTranslated(r meeting) bool {
	for _, jump := range c.walkHook(r.hook, r.at) {
		if jump.States == netfilter.StateDNAT && jump.has(r.name) {
			return true
		}
	}
	return r.States == netfilter.StateDNAT
}
