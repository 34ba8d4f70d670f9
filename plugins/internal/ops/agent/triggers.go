package agent

// These are the changes that matter to host ports, and that no poll of the ruleset shows.

import (
	"context"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// watchNetwork follows the node's links, addresses, routes and forwarding sysctls.
func (l *rulesLoop) watchNetwork(ctx context.Context) {
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		1<<(unix.RTNLGRP_IPV4_NETCONF-1) | 1<<(unix.RTNLGRP_IPV6_NETCONF-1)
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		l.log.WithError(err).Warn("cannot watch the node's links and routes")
		return
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	for ctx.Err() == nil {
		messages, overflow := conn.Receive()
		if overflow != nil {
			l.linkChanged.Store(true)
			l.findingsStale.Store(true)
		}
		for _, message := range messages {
			l.noteNetworkChange(message)
		}
	}
}

// noteNetworkChange passes over the reports that a healthy link sends for a while after it is made.
func (l *rulesLoop) noteNetworkChange(message netlink.Message) {
	isIPv6 := message.Data[0] == unix.AF_INET6
	mayKillPorts := true
	switch message.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		// A pod's link shows it come and go, whichever plugin adds it. A dead pod's rules must not reach the next.
		link := nl.DeserializeIfInfomsg(message.Data)
		if link.Change != 0 {
			l.linkChanged.Store(true)
		}
		mayKillPorts = message.Header.Type == unix.RTM_DELLINK || link.Flags&unix.IFF_LOWER_UP == 0
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		// Under IPVS the nftables store lists the node's subnets. Each pod's link brings a link-local address.
		if !isIPv6 || nl.DeserializeIfAddrmsg(message.Data).Scope != unix.RT_SCOPE_LINK {
			l.addressChanged.Store(true)
		}
		return
	case unix.RTM_NEWROUTE:
		mayKillPorts = !isIPv6
	}
	if mayKillPorts {
		l.findingsStale.Store(true)
	}
}

// pollLegacyPolicies renews the findings when the policy of a legacy FORWARD chain changes.
// That leaves the table's size as it was, so the rules loop does not see it.
func (a *agent) pollLegacyPolicies(ctx context.Context) {
	dropped := map[netfilter.Family]bool{}
	for ctx.Err() == nil {
		for _, family := range xtables.Families() {
			table, err := netfilter.Legacy(ctx, family, "filter")
			if err != nil {
				continue // doctor reports a table that cannot be read
			}
			if drops, _ := table.DropsByDefault("FORWARD"); drops != dropped[family] {
				dropped[family] = drops
				a.findingsStale.Store(true)
			}
		}
		sleep(ctx, findingsPace)
	}
}
