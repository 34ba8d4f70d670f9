package explain

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// The names under which every port mapping plugin keeps its rules.
const (
	hostPortTable = "cni_hostport"
	podChains     = "CNI-DN-"
)

// orderProbeTime is short because only the probe's conntrack entry is wanted.
const orderProbeTime = 50 * time.Millisecond

// conflict is another program's NAT rule that may take a port.
type conflict struct {
	rule
	reach
	// ahead says whether it comes before the pod's rules. Only yes is certain.
	ahead answer
}

// conflicts returns the NAT rules that a request may meet at a hook before the pod's.
func (m *mapping) conflicts(source ruleSource, hook trace.Hook, request packet) (found []conflict) {
	bases := slices.DeleteFunc(m.hooked(m.family, hook), func(base baseChain) bool { return !base.nat })
	var own baseChain
	for _, base := range bases {
		if m.isOwnTable(base.chain) {
			own = base
		}
	}
	for _, base := range bases {
		if base.priority > dnatPriority || base.table == hostPortTable || base.table == fenceTable {
			continue
		}
		// Of two chains with one priority, the kernel runs the newer first. The age of their tables is only a hint.
		ahead := no
		switch {
		case base == own, base.priority < dnatPriority:
			ahead = yes
		case base.tableHandle == 0, base.tableHandle > own.tableHandle:
			ahead = maybe
		}
		for r, way := range walk(source, base.chain, request) {
			if strings.HasPrefix(r.Target, podChains) {
				break
			}
			skips := base == own && way.sure && r.has(netfilter.Accept)
			if !way.few && (skips || r.translates() && r.To.Addr() != m.PodIP) {
				found = append(found, conflict{r, way, ahead})
			}
		}
	}
	return found
}

// isOwnTable reports whether a chain is in the table that has the pod's DNAT rules.
func (m *mapping) isOwnTable(c chain) bool {
	return c.store == m.Store && (c.table == hostPortTable || c.table == "nat" && c.store != hostport.Nftables)
}

// checkNAT looks for a rule that takes one of the mapping's ports from clients on other machines.
func (m *mapping) checkNAT() Step {
	host := m.sampleAddress()
	for i := range m.Count {
		if step := m.checkPort(netip.AddrPortFrom(host, m.HostPort+uint16(i))); step.Code != "" {
			return step
		}
	}
	return pass("no other rule is sure to take it")
}

// checkPort goes by the rules where they leave no doubt. Otherwise it has the kernel
// decide a connection from the node, provided that one meets the same rule.
func (m *mapping) checkPort(asked netip.AddrPort) Step {
	fromNode := func() []conflict { return m.conflicts(m.all, trace.Output, m.ownRequestTo(asked)) }
	var found []conflict
	if held, ok := m.holder(asked.Addr()); ok && !asked.Addr().IsLoopback() {
		found = m.conflicts(m.fromOutside, trace.Prerouting, m.requestTo(asked, held.Name))
	} else {
		found = fromNode()
	}
	for _, c := range found {
		taken := c.sure && c.ahead != no
		doubtful := c.sure && c.ahead != yes || !c.sure && c.byPort
		same := func(other conflict) bool { return other.table == c.table && other.To == c.To }
		if doubtful && slices.ContainsFunc(fromNode(), same) {
			if server, _ := m.probe(asked, orderProbeTime); server.IsValid() {
				taken = server.Addr() != m.PodIP && c.sendsTo(server)
			}
		}
		if taken {
			return m.diverted(c.rule, "a connection", asked)
		}
	}
	return nothingToSay
}

// sendsTo reports whether a rule is a NAT rule that may give a packet that destination.
func (r rule) sendsTo(to netip.AddrPort) bool {
	if r.has(netfilter.Redirect) {
		return isLocal(to.Addr())
	}
	return r.translates() && overlap(r.To.Addr(), to.Addr()) && (r.To.Port() == 0 || r.To.Port() == to.Port())
}

// diverted is the verdict on a rule that takes a connection before the pod's rules see it.
func (m *mapping) diverted(r rule, what string, asked netip.AddrPort) Step {
	step := m.quote(suspect(Diverted, "%s to %s/%s does not reach %s, because %s comes first",
		what, asked, m.Protocol, m.Owner, r), r).
		advise("give the pod another host port, or delete the rule, also from the configuration that it is loaded from")
	port, zone := asked.Port(), zoneChain.FindStringSubmatch(r.name)
	switch {
	case strings.HasPrefix(r.name, "KUBE-") || r.table == "kube-proxy":
		return step.advise("give the pod or the Service another port; `kubectl get services -A | grep -w %d` finds the Service",
			port)
	case r.name == "DOCKER":
		return step.advise("give the pod or the Docker container another port; `docker ps --filter publish=%d` finds it",
			port)
	case zone != nil:
		const remove = `firewall-cmd --zone %s --remove-forward-port "$(firewall-cmd --zone %[1]s --list-forward-ports | grep ^port=%d:proto=%s:)"`
		return step.run(remove+" --permanent", zone[1], port, m.Protocol).run(remove, zone[1], port, m.Protocol)
	case r.store == hostport.Nftables:
		return step.run("nft delete rule %s %s %s handle %d", nftFamily(r.family), r.table, r.name, r.Handle)
	}
	return step.run(m.iptables(r.chain)+" -D %s %d", r.name, r.Number)
}
