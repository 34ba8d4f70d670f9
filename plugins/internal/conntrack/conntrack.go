// Package conntrack removes flows that a change of rules has made wrong. NAT is
// decided on a flow's first packet, and a UDP or SCTP flow that keeps sending
// would go on to its old destination for ever.
package conntrack

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	messageGet, messageDelete = 1, 2

	flowOriginal, flowReply, flowID, flowZone = 1, 2, 12, 18
	tupleAddresses, tupleProtocol             = 1, 2
	sourceV4, sourceV6                        = 1, 3 // the destination comes next
	protocolNumber, sourcePort                = 1, 2 // the destination comes next
)

// Flow is a tracked UDP or SCTP flow.
type Flow struct {
	Protocol uint8
	// Asked is where the client sends, and Server is where that ends up.
	Asked, Server netip.AddrPort
}

// Purge reads a family's flows once, and removes those that are stale.
func Purge(conn *netfilter.Conn, family xtables.Family, stale func(Flow) bool) (removed int, err error) {
	// A dump walks the whole hash table, some 9 ms, however empty that is.
	if count, _ := sysctl.Sysctl("net.netfilter.nf_conntrack_count"); count == "0" {
		return 0, nil
	}
	request := netfilter.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Type: messageGet, Family: netfilter.Family(family)}
	var doomed []netfilter.Attributes
	err = conn.Dump(request, func(item netfilter.Attributes, _ bool) bool {
		original := item.Get(flowOriginal)
		protocol := uint8(original.Get(tupleProtocol).Get(protocolNumber).Number())
		if (protocol == unix.IPPROTO_UDP || protocol == unix.IPPROTO_SCTP) &&
			stale(Flow{protocol, end(original, family, 1), end(item.Get(flowReply), family, 0)}) {
			doomed = append(doomed, identity(item))
		}
		return true
	})
	if errors.Is(err, netfilter.ErrInterrupted) {
		err = nil // flows come and go all the time, and new ones follow the new rules
	}
	request.Type = messageDelete
	for _, request.Attributes = range doomed {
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

// end returns a tuple's source (0) or destination (1).
func end(tuple netfilter.Attributes, family xtables.Family, which uint16) netip.AddrPort {
	var source uint16 = sourceV4
	if family == xtables.IPv6 {
		source = sourceV6
	}
	address, _ := netip.AddrFromSlice(tuple.Get(tupleAddresses).Get(source + which))
	return netip.AddrPortFrom(address, uint16(tuple.Get(tupleProtocol).Get(sourcePort+which).Number()))
}

// identity names exactly this flow, and not a newer one between the same ports.
func identity(flow netfilter.Attributes) netfilter.Attributes {
	name := netfilter.Attributes{}.AddNested(flowOriginal, flow.Get(flowOriginal))
	for _, kind := range []uint16{flowID, flowZone} {
		if value := flow.Get(kind); value != nil {
			name = name.Add(kind, value)
		}
	}
	return name
}
