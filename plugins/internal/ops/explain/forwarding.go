package explain

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// checkForwarding looks at the interfaces by which requests and replies come in,
// since IPv4 forwards a packet only if the setting of that interface says so.
func (m *mapping) checkForwarding() Step {
	if m.HostIP.IsLoopback() {
		return m.checkLocalhost()
	}
	var usual, others []Step
	for _, u := range m.ownUplinks() {
		step := m.checkForwardingOn(u.Name)
		others = append(others, step.excused())
		if u.usual {
			usual = append(usual, step)
		}
	}
	// One uplink that forwards is enough for some clients.
	if slices.ContainsFunc(usual, func(s Step) bool { return s.Code == "" }) {
		usual = nil
	}
	return firstFault(slices.Concat(usual, []Step{m.checkForwardingOn(m.out)}, others, []Step{pass("on")})...)
}

func (m *mapping) checkForwardingOn(link string) Step {
	setting := forwardingSysctl(m.family, link)
	if setting == "" {
		return nothingToSay
	}
	return suspect(ForwardingOff, "%s is 0, so packets that come in by %s are not forwarded", setting, link).
		advise("turn it on, and keep the setting in /etc/sysctl.d").
		run("sysctl -w %s=1", setting)
}

// forwardingSysctl names the setting that keeps packets from a link from being forwarded, if one does.
func forwardingSysctl(family xtables.Family, link string) string {
	const ipv4, ipv6 = "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"
	own := linkSysctl(family, link, "forwarding")
	switch {
	case family == xtables.IPv6 && sysctlIs(ipv6, "0") && !sysctlIs(linkSysctl(family, link, "force_forwarding"), "1"):
		return ipv6
	case family == xtables.IPv6, !sysctlIs(own, "0"):
		return ""
	case sysctlIs(ipv4, "0"):
		return ipv4
	}
	return own
}

func (m *mapping) checkLocalhost() Step {
	if m.Masquerades&hostport.FromLocalhost == 0 {
		return fail(Unreachable, "%s cannot answer a client at %s, because its network does not masquerade that address",
			m.Owner, m.HostIP).
			advise(`connect to another address of the node, or set "snat" to true and recreate the pod`)
	}
	setting := linkSysctl(xtables.IPv4, m.out, "route_localnet")
	if sysctlIs(setting, "0") && sysctlIs("net.ipv4.conf.all.route_localnet", "0") {
		return fail(ForwardingOff, "%s is 0, so packets from %s may not leave by %s", setting, m.HostIP, m.out).
			advise("run `%s`, which turns it on if it can keep pods away from localhost; `portmap-shim doctor` says if it cannot",
				repairCommand)
	}
	return pass("not needed from the node itself")
}

// checkFirewall looks for a forward chain that is sure to drop a new connection from
// another machine. Where a rule may accept it, only a trace can tell.
func (m *mapping) checkFirewall() Step {
	step := pass("no forward chain is sure to drop it")
	if m.HostIP.IsLoopback() {
		return step
	}
	request := m.translated(m.requestTo(m.target, linkNames(m.ownUplinks())...))
	for _, base := range m.hooked(m.family, trace.Forward) {
		if found := m.checkChain(base.chain, request); found.Code != "" && step.Status != Fail {
			step = found
		}
	}
	return step
}

func (m *mapping) checkChain(base chain, request packet) Step {
	someClients := false
	for r, way := range walk(m.fromOutside, base, request) {
		accepts := r.has(netfilter.Accept, netfilter.Queue)
		if accepts && !way.few {
			break
		}
		someClients = someClients || accepts
		if !r.drops() || !way.sure {
			continue
		}
		step := m.allow(suspect(Dropped, "%s drops new connections from other machines", r),
			meeting{rule: r, at: request, hook: trace.Forward})
		if m.PodIP.IsValid() {
			step = step.adding(" to %s at %s/%s", m.Owner, m.target, m.Protocol)
		}
		if someClients {
			return step.adding(", except those of certain clients").excused()
		}
		return step
	}
	return nothingToSay
}
