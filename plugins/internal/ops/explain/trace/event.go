package trace

import (
	"encoding/binary"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// Action is what a rule or a policy did with a packet. A reject shows as Drop.
type Action int32

// The actions that take a packet out of its hook.
const (
	Drop   Action = 0
	Stolen Action = 2
	Queue  Action = 3
)

const (
	tcpFlagsOffset = 13
	tcpSYN, tcpRST = 0x02, 0x04

	sctpChunkOffset = 12
	sctpAbort       = 6
)

// Header is a packet as it was at one place.
type Header struct {
	Source, Dest netip.AddrPort
	// In and Out are the indexes of interfaces; zero where the hook has none.
	In, Out int
	// Refusal is true of a TCP reset and of an SCTP abort.
	Refusal bool
	// followUp is true of a TCP packet that is no SYN.
	followUp bool
}

// Event is one report from nf_tables: a packet matched a rule, or met a policy.
type Event struct {
	Header
	Family       netfilter.Family
	Table, Chain string
	// Handle is zero for the chain's policy.
	Handle uint64
	Action Action
	Mark   uint32
	// Remarked is true if the mark is not that of the packet's last event.
	Remarked bool
	// Checkpoint is the last one that the packet has passed, which may be this chain.
	Checkpoint

	// id is the same in a packet's events until a bridge hands the packet up to the node.
	id uint64
	// ours is true of an event in the trace's own table.
	ours bool
	// endOfChain is true if the packet merely ran out of rules. Only its header is news.
	endOfChain bool
}

// parseEvent leaves the Header empty unless this is the first event in a base
// chain, since the kernel sends it only then.
func parseEvent(message netlink.Message) Event {
	const genericHeader = 4 // struct nfgenmsg
	a := netfilter.Attributes(message.Data[genericHeader:])
	e := Event{
		Header: parseHeader(a),
		Family: netfilter.Family(message.Data[0]),
		Table:  a.TextOf(unix.NFTA_TRACE_TABLE),
		Chain:  a.TextOf(unix.NFTA_TRACE_CHAIN),
		Mark:   uint32(a.NumberOf(unix.NFTA_TRACE_MARK)),
		id:     a.NumberOf(unix.NFTA_TRACE_ID),
	}
	if a.NumberOf(unix.NFTA_TRACE_TYPE) == unix.NFT_TRACETYPE_POLICY {
		e.Action = Action(a.NumberOf(unix.NFTA_TRACE_POLICY))
	} else {
		e.Handle = a.NumberOf(unix.NFTA_TRACE_RULE_HANDLE)
		e.Action = Action(a.Get(unix.NFTA_TRACE_VERDICT).NumberOf(unix.NFTA_VERDICT_CODE))
		if e.Action > 0 {
			e.Action &= 0xff // the rest is a queue's number or an errno
		}
		e.endOfChain = e.Handle == 0
	}
	return e
}

func parseHeader(a netfilter.Attributes) Header {
	network, transport := a.Get(unix.NFTA_TRACE_NETWORK_HEADER), a.Get(unix.NFTA_TRACE_TRANSPORT_HEADER)
	if len(network) < 20 || len(transport) < 4 {
		return Header{}
	}
	family, protocol := netfilter.IPv4, network[9]
	if network[0]>>4 == 6 {
		family, protocol = netfilter.IPv6, network[6]
	}
	offset, length := netfilter.AddressLayout(family)
	if len(network) < int(offset+2*length) {
		return Header{}
	}
	source, _ := netip.AddrFromSlice(network[offset : offset+length])
	dest, _ := netip.AddrFromSlice(network[offset+length : offset+2*length])
	isTCP := protocol == unix.IPPROTO_TCP && len(transport) > tcpFlagsOffset
	isAbort := protocol == unix.IPPROTO_SCTP && len(transport) > sctpChunkOffset && transport[sctpChunkOffset] == sctpAbort
	return Header{
		Source:   netip.AddrPortFrom(source, binary.BigEndian.Uint16(transport)),
		Dest:     netip.AddrPortFrom(dest, binary.BigEndian.Uint16(transport[2:])),
		In:       int(a.NumberOf(unix.NFTA_TRACE_IIF)),
		Out:      int(a.NumberOf(unix.NFTA_TRACE_OIF)),
		Refusal:  isAbort || isTCP && transport[tcpFlagsOffset]&tcpRST != 0,
		followUp: isTCP && transport[tcpFlagsOffset]&tcpSYN == 0,
	}
}
