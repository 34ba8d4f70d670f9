package explain

import (
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// CheckForwarding looks at the interfaces by which requests and replies come in,
// since IPv4 forwards a packet only if the setting of that interface says so.
func (c *Checker) CheckForwarding(m Mapping) Step {
	const name = "forwarding"
	if m.HostIP.IsLoopback() {
		return c.checkLocalhost(m)
	}
	uplinks := c.uplinksOf(m)
	if verdict := forwardingOff(m.family(), "all"); verdict != nil && len(uplinks) == 0 {
		return suspect(name, "off", verdict)
	}
	needed := linkNames(slices.DeleteFunc(slices.Clone(uplinks), func(u uplink) bool { return !u.usual }))
	if len(needed) > 0 && !slices.ContainsFunc(needed, func(link string) bool { return forwardingOff(m.family(), link) == nil }) {
		return suspect(name, "off on "+needed[0], forwardingOff(m.family(), needed[0]))
	}
	links := linkNames(uplinks)
	if route, err := routeTo(m.PodIP, nil); err == nil {
		podLink := c.name(route.LinkIndex)
		if verdict := forwardingOff(m.family(), podLink); verdict != nil {
			return suspect(name, "off on "+podLink, verdict)
		}
		needed = append(needed, podLink)
	}
	for _, link := range links {
		if verdict := forwardingOff(m.family(), link); verdict != nil {
			return Step{Name: name, Status: Note, Detail: "off on " + link + ", which matters only to clients there", Verdict: verdict}
		}
	}
	return pass(name, strings.TrimSuffix("on for "+strings.Join(slices.Compact(needed), ", "), " for "))
}

// forwardingOff returns nil if packets that come in by the link are forwarded.
func forwardingOff(family xtables.Family, link string) *Verdict {
	setting := linkSysctl(link, "forwarding")
	if family == xtables.IPv6 {
		if sysctlIs("net.ipv6.conf."+strings.ReplaceAll(link, ".", "/")+".force_forwarding", "1") {
			return nil
		}
		setting = "net.ipv6.conf.all.forwarding"
	}
	if !sysctlIs(setting, "0") {
		return nil
	}
	if family == xtables.IPv4 && sysctlIs("net.ipv4.ip_forward", "0") {
		setting = "net.ipv4.ip_forward"
	}
	packets := "packets that come in by " + link
	if link == "all" {
		packets = "packets"
	}
	return verdictf(ForwardingOff, "%s is 0, so %s are not forwarded", setting, packets).
		advise("turn it on, and keep the setting in /etc/sysctl.d", "sysctl -w "+shellWord(setting+"=1"))
}

func (c *Checker) checkLocalhost(m Mapping) Step {
	const name = "forwarding"
	if !m.masqueradesLocalhost() {
		return fail(name, fmt.Sprint(m.HostIP, " is not masqueraded"),
			verdictf(Unreachable, "%s cannot answer a client at %s, because its network does not masquerade that address", m.Owner, m.HostIP).
				advise(`connect to another address of the node; for 127.0.0.1, set "snat" to true and recreate the pod`))
	}
	route, err := routeTo(m.PodIP, nil)
	link := c.name(route.LinkIndex)
	if setting := linkSysctl(link, "route_localnet"); err == nil && sysctlIs(setting, "0") && sysctlIs(linkSysctl("all", "route_localnet"), "0") {
		return fail(name, "route_localnet is off on "+link, verdictf(ForwardingOff, "%s is 0, so packets from %s may not leave by %s", setting, m.HostIP, link).
			advise("have it turned on, together with the rules that keep pods away from localhost", repairCommand))
	}
	return pass(name, "not needed from the node itself")
}
