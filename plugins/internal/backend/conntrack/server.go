package conntrack

import (
	"encoding/binary"
	"net/netip"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Server returns who gets a client's connection after NAT; zero if conntrack has no such entry.
func Server(conn *netfilter.Conn, protocol uint8, client, asked netip.AddrPort) netip.AddrPort {
	family, source, dest := xtables.FamilyOf(asked.Addr()), uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if family == xtables.IPv6 {
		source, dest = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	tuple := netfilter.Nested(nl.CTA_TUPLE_ORIG,
		netfilter.Nested(nl.CTA_TUPLE_IP,
			netlink.Attribute{Type: source, Data: client.Addr().AsSlice()},
			netlink.Attribute{Type: dest, Data: asked.Addr().AsSlice()}),
		netfilter.Nested(nl.CTA_TUPLE_PROTO,
			netlink.Attribute{Type: nl.CTA_PROTO_NUM, Data: []byte{protocol}},
			netlink.Attribute{Type: nl.CTA_PROTO_SRC_PORT, Data: binary.BigEndian.AppendUint16(nil, client.Port())},
			netlink.Attribute{Type: nl.CTA_PROTO_DST_PORT, Data: binary.BigEndian.AppendUint16(nil, asked.Port())}))
	flow, _ := conn.Get(netfilter.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Type: nl.IPCTNL_MSG_CT_GET, Family: family,
		Attributes: []netlink.Attribute{tuple}})
	return tupleOf(flow.Get(nl.CTA_TUPLE_REPLY), family).Source
}
