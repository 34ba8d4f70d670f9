package conntrack

import (
	"encoding/binary"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The kernel's numbers for a filter, and its flags for the fields to compare.
const (
	ctaFilter, ctaStatusMask          = 25, 26
	ctaFilterOriginal, ctaFilterReply = 1, 2

	bySource, byProtocol, bySourcePort, byDestPort = 1 << 0, 1 << 3, 1 << 4, 1 << 5

	statusDNAT = 1 << 5
)

// mostTranslations take about as long as one Purge, since each walks the whole table.
const mostTranslations = 8

// PurgeTranslated has the kernel remove the flows that a few DNAT rules have translated, and reports whether
// it did. That needs Linux 6.12. It is for IPv4 alone, since the filter compares IPv6 addresses wrongly.
func PurgeTranslated(conn *netfilter.Conn, dnats []hostport.DNATRule) (done bool) {
	translations := map[hostport.DNATRule]bool{}
	for _, f := range dnats {
		translations[hostport.DNATRule{Port: f.Port, Target: f.Target}] = true
		if len(translations) > mostTranslations || !f.Target.Addr().Is4() {
			return false
		}
	}
	for f := range translations {
		if _, err := conn.Get(deletionOf(f)); err != nil {
			return false
		}
	}
	return true
}

// deletionOf is a request with a filter for the flows that the rule has translated.
func deletionOf(dnat hostport.DNATRule) netfilter.Message {
	ports := func(kind, number uint16) netlink.Attribute {
		return netfilter.Nested(nl.CTA_TUPLE_PROTO,
			netfilter.Bytes(nl.CTA_PROTO_NUM, []byte{byte(dnat.Protocol)}),
			portAttribute(kind, number))
	}
	flags := func(kind uint16, bits uint32) netlink.Attribute {
		return netfilter.Bytes(kind, binary.NativeEndian.AppendUint32(nil, bits))
	}
	server := netfilter.Nested(nl.CTA_TUPLE_IP, netfilter.Bytes(nl.CTA_IP_V4_SRC, dnat.Target.Addr().AsSlice()))
	return newRequest(nl.IPCTNL_MSG_CT_DELETE, netfilter.IPv4,
		netfilter.Nested(nl.CTA_TUPLE_ORIG, ports(nl.CTA_PROTO_DST_PORT, dnat.Number)),
		netfilter.Nested(nl.CTA_TUPLE_REPLY, server, ports(nl.CTA_PROTO_SRC_PORT, dnat.Target.Port())),
		netfilter.Nested(ctaFilter, flags(ctaFilterOriginal, byProtocol|byDestPort), flags(ctaFilterReply, bySource|byProtocol|bySourcePort)),
		netfilter.Uint32(nl.CTA_STATUS, statusDNAT), netfilter.Uint32(ctaStatusMask, statusDNAT),
	)
}
