// Package conntrack removes flows that a change of rules has made wrong. NAT is
// decided on a flow's first packet, so a client that keeps sending, or that connects
// again from the same port, would go on to its old destination.
//
// It takes the protocol's definitions from vishvananda/netlink, but not its
// ConntrackDeleteFilters, which leaves out the ports of SCTP flows and holds
// every flow of the node in memory.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Tuple is the addresses and ports of the packets in one direction of a flow.
type Tuple struct{ Source, Dest netip.AddrPort }

// Flow is a tracked flow. Without NAT, Reply is Original reversed.
type Flow struct {
	Protocol        uint8
	Original, Reply Tuple
}

// Validate returns an error if Purge cannot work on this kernel. It changes nothing.
func Validate(conn *netfilter.Conn) error {
	const getStatistics = 5 // IPCTNL_MSG_CT_GET_STATS
	_, err := conn.Get(newRequest(getStatistics, unix.AF_UNSPEC))
	if netfilter.LacksSubsystem(err) {
		return netfilter.MissingModule("nf_conntrack_netlink", "clearing stale flows")
	}
	return err
}

// Purge reads a family's flows once, and removes those that are stale.
func Purge(conn *netfilter.Conn, family xtables.Family, stale func(Flow) bool) (removed int, err error) {
	// A dump walks the whole hash table, some 9 ms, however empty that is.
	if count, _ := sysctl.Sysctl("net.netfilter.nf_conntrack_count"); count == "0" {
		return 0, nil
	}
	if err := Validate(conn); err != nil {
		return 0, err
	}
	var deletions []netfilter.Message
	err = conn.Dump(newRequest(nl.IPCTNL_MSG_CT_GET, family), func(item netfilter.Attributes, _ bool) bool {
		original := item.Get(nl.CTA_TUPLE_ORIG)
		protocol := uint8(original.Get(nl.CTA_TUPLE_PROTO).NumberOf(nl.CTA_PROTO_NUM))
		if stale(Flow{protocol, tupleOf(original, family), tupleOf(item.Get(nl.CTA_TUPLE_REPLY), family)}) {
			deletions = append(deletions, newRequest(nl.IPCTNL_MSG_CT_DELETE, family, identity(item)...))
		}
		return true
	})
	for _, request := range deletions {
		if _, failure := conn.Get(request); failure == nil {
			removed++
		} else if err == nil && !errors.Is(failure, unix.ENOENT) {
			err = failure
		}
	}
	if err != nil {
		return removed, fmt.Errorf("clearing %s flows from conntrack: %w", family, err)
	}
	return removed, nil
}

func tupleOf(tuple netfilter.Attributes, family xtables.Family) Tuple {
	end := func(addressKind, portKind uint16) netip.AddrPort {
		address, _ := netip.AddrFromSlice(tuple.Get(nl.CTA_TUPLE_IP).Get(addressKind))
		return netip.AddrPortFrom(address, uint16(tuple.Get(nl.CTA_TUPLE_PROTO).NumberOf(portKind)))
	}
	source, dest := addressKinds(family)
	return Tuple{end(source, nl.CTA_PROTO_SRC_PORT), end(dest, nl.CTA_PROTO_DST_PORT)}
}

// identity names exactly this flow, and not a newer one between the same ports.
func identity(flow netfilter.Attributes) []netlink.Attribute {
	name := []netlink.Attribute{{Type: nl.CTA_TUPLE_ORIG | netlink.Nested, Data: flow.Get(nl.CTA_TUPLE_ORIG)}}
	for _, kind := range []uint16{nl.CTA_ID, nl.CTA_ZONE} {
		if value := flow.Get(kind); value != nil {
			name = append(name, netfilter.Bytes(kind, value))
		}
	}
	return name
}

// addressKinds gives the attributes that hold a family's addresses in a tuple.
func addressKinds(family xtables.Family) (source, dest uint16) {
	if family == xtables.IPv6 {
		return nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	return nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
}

func newRequest(kind uint8, family xtables.Family, attributes ...netlink.Attribute) netfilter.Message {
	return netfilter.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Type: kind, Family: family, Attributes: attributes}
}

func portAttribute(kind, port uint16) netlink.Attribute {
	return netfilter.Bytes(kind, binary.BigEndian.AppendUint16(nil, port))
}
