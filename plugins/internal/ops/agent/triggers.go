package agent

// These are the changes that can kill a host port and that the rules loop does not see.

import (
	"context"
	"encoding/binary"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// watchRouting renews the findings when a link goes down, or a route or a forwarding sysctl changes.
func (a *agent) watchRouting(ctx context.Context) {
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		1<<(unix.RTNLGRP_IPV4_NETCONF-1) | 1<<(unix.RTNLGRP_IPV6_NETCONF-1)
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		a.log.WithError(err).Warn("cannot watch the node's links and routes")
		return
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	for ctx.Err() == nil {
		messages, overflow := conn.Receive()
		if overflow != nil || slices.ContainsFunc(messages, mayKillPorts) {
			a.renewFindings()
		}
	}
}

// mayKillPorts passes over the reports that a healthy link sends for a while after it is made.
func mayKillPorts(message netlink.Message) bool {
	switch message.Header.Type {
	case unix.RTM_NEWLINK:
		flags := binary.NativeEndian.Uint32(message.Data[8:]) // of struct ifinfomsg
		return flags&unix.IFF_LOWER_UP == 0
	case unix.RTM_NEWROUTE:
		return message.Data[0] != unix.AF_INET6
	}
	return true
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
				a.renewFindings()
			}
		}
		sleep(ctx, findingsPace)
	}
}
