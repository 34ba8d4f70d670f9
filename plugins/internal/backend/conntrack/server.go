package conntrack

import (
	"net/netip"

	"github.com/vishvananda/netlink/nl"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Server returns who gets a client's connection after NAT; zero if conntrack has no such entry.
func Server(conn *netfilter.Conn, protocol uint8, client, asked netip.AddrPort) netip.AddrPort {
	family := xtables.FamilyOf(asked.Addr())
	source, dest := addressKinds(family)
	tuple := netfilter.Nested(nl.CTA_TUPLE_ORIG,
		netfilter.Nested(nl.CTA_TUPLE_IP,
			netfilter.Bytes(source, client.Addr().AsSlice()),
			netfilter.Bytes(dest, asked.Addr().AsSlice())),
		netfilter.Nested(nl.CTA_TUPLE_PROTO,
			netfilter.Bytes(nl.CTA_PROTO_NUM, []byte{protocol}),
			portAttribute(nl.CTA_PROTO_SRC_PORT, client.Port()),
			portAttribute(nl.CTA_PROTO_DST_PORT, asked.Port())))
	flow, _ := conn.Get(newRequest(nl.IPCTNL_MSG_CT_GET, family, tuple))
	return tupleOf(flow.Get(nl.CTA_TUPLE_REPLY), family).Source
}
