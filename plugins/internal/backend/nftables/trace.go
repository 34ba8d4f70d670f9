package nftables

import (
	"net/netip"
	"time"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The limits, in packets a second, keep a busy port from flooding the reader of the trace.
const (
	requestsPerSecond = 10
	repliesPerSecond  = 100
)

// The sets of the trace's table, beside one of the watched addresses for each family.
const (
	// clientsSet has the source ports of the traced requests.
	clientsSet = "clients"
	// confirmedSet has those whose second packet was traced too.
	confirmedSet = "confirmed"
	clientsTime  = 5 * time.Second
)

// TraceSelector says which connections to trace.
type TraceSelector struct {
	Port hostport.Port
	// Addresses are the node's own, at which the port is watched.
	Addresses []netip.Addr
	// From, if set, is the only client.
	From netip.Addr
	// Targets are where the port is mapped to.
	Targets []netip.AddrPort
}

// Trace is a change to the table that sets nftrace for explain. No rule has a
// verdict, and each one that starts a trace depends on a set whose elements time out.
type Trace struct {
	TraceSelector
	batch Transaction
}

// NewTrace returns an empty change.
func NewTrace(table netfilter.NFT, selector TraceSelector) *Trace {
	return &Trace{selector, Transaction{table: table}}
}

// Commit makes the change, and starts the next.
func (t *Trace) Commit() error {
	batch := t.batch
	t.batch.messages = nil
	if batch.err != nil {
		return batch.err
	}
	return batch.table.Conn.Commit(batch.messages)
}

// AddTable adds the table, with the table flags, and its sets.
func (t *Trace) AddTable(flags uint32, lifetime time.Duration) {
	t.batch.request(unix.NFT_MSG_NEWTABLE, netlink.Create, netfilter.Uint32(unix.NFTA_TABLE_FLAGS, flags))
	t.addSet(xtables.IPv4.String(), ipv4Type, 4, lifetime)
	t.addSet(xtables.IPv6.String(), ipv6Type, 16, lifetime)
	t.addSet(clientsSet, portType, 2, clientsTime)
	t.addSet(confirmedSet, portType, 2, clientsTime)
	for _, address := range t.Addresses {
		t.batch.changeElement(unix.NFT_MSG_NEWSETELEM, netlink.Create, xtables.FamilyOf(address).String(), element(address.AsSlice()))
	}
}

func (t *Trace) addSet(name string, keyType, keyLength uint32, timeout time.Duration) {
	t.batch.declareSet(name, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL, keyType, keyLength,
		netfilter.Uint64(unix.NFTA_SET_TIMEOUT, uint64(timeout.Milliseconds())))
}

// AddChain adds a filter chain. Its place has a device for the ingress hook, and is otherwise empty.
func (t *Trace) AddChain(name string, hook uint32, priority int32, place ...netlink.Attribute) {
	place = append(place,
		netfilter.Uint32(unix.NFTA_HOOK_HOOKNUM, hook),
		netfilter.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(priority)))
	t.batch.request(unix.NFT_MSG_NEWCHAIN, netlink.Create,
		netfilter.Text(unix.NFTA_CHAIN_NAME, name),
		netfilter.Text(unix.NFTA_CHAIN_TYPE, "filter"),
		netfilter.Nested(unix.NFTA_CHAIN_HOOK, place...))
}

// StartTraces has a chain trace a client's first packet, the replies, and the packet that
// ends a TCP handshake. It works ahead of conntrack, so that a drop in the raw table is seen.
func (t *Trace) StartTraces(chain string) {
	const syn, ack = 0x02, 0x10
	toPort := portRange(t.Port.Protocol, t.Port.Number, t.Port.Number)
	from := sourceIn(hostport.Only(t.From))
	var opening clause
	if t.Port.Protocol == hostport.TCP {
		opening = tcpFlags(syn|ack, syn)
		unconfirmed := newClause("", sourcePort, &expr.Lookup{SourceRegister: 1, SetName: confirmedSet, Invert: true})
		t.trace(chain, toPort, tcpFlags(syn, 0), inSet(sourcePort, clientsSet), unconfirmed, remember(confirmedSet))
	}
	for _, like := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		if !t.From.IsValid() || t.From.Is4() == like.Is4() {
			_, dest := address(like, 1)
			watched := inSet(dest, xtables.FamilyOf(like).String())
			t.trace(chain, inFamilyOf(like), toPort, watched, from, opening, limit(requestsPerSecond), remember(clientsSet))
		}
	}
	for _, target := range t.Targets {
		t.trace(chain, inFamilyOf(target.Addr()), t.inProtocol(), sourceIn(hostport.Only(target.Addr())),
			holds(sourcePort, wireOrder(target.Port())), inSet(destPort, clientsSet), limit(repliesPerSecond))
	}
}

// TraceMasqueradedReplies finds by conntrack the replies to a client that got another source port.
func (t *Trace) TraceMasqueradedReplies(chain string) {
	const reply = 1 // IP_CT_DIR_REPLY
	t.trace(chain, t.inProtocol(),
		holds(conntrack(expr.CtKeyDIRECTION), []byte{reply}),
		holds(conntrack(expr.CtKeyPROTODST), wireOrder(t.Port.Number)),
		inSet(conntrack(expr.CtKeyPROTOSRC), clientsSet),
		limit(repliesPerSecond))
}

// ReportKnownFlows adds a rule that a packet matches if conntrack had an entry for it.
func (t *Trace) ReportKnownFlows(chain string) {
	confirmed := hostOrder(1 << 3) // IPS_CONFIRMED
	known := newClause("", conntrack(expr.CtKeySTATUS), masked(confirmed), equals(confirmed))
	t.batch.appendRule(chain, ruleOf(known))
}

// The trace is never printed, so its own clauses have no text.
func (t *Trace) trace(chain string, matches ...clause) {
	start := newClause("", &expr.Immediate{Register: 1, Data: []byte{1}},
		&expr.Meta{Key: expr.MetaKeyNFTRACE, Register: 1, SourceRegister: true})
	t.batch.appendRule(chain, rule{clauses: append(matches, start)})
}

func (t *Trace) inProtocol() clause {
	return holds(meta(expr.MetaKeyL4PROTO), []byte{byte(t.Port.Protocol)})
}

// inFamilyOf needs no text in any rule, because nft adds it to any match on an address.
func inFamilyOf(like netip.Addr) clause {
	return holds(meta(expr.MetaKeyNFPROTO), []byte{byte(xtables.FamilyOf(like))})
}

func holds(load expr.Any, value []byte) clause {
	return newClause("", load, equals(value))
}

func inSet(load expr.Any, set string) clause {
	return newClause("", load, &expr.Lookup{SourceRegister: 1, SetName: set})
}

func remember(set string) clause {
	return newClause("", sourcePort, &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

func limit(perSecond uint32) clause {
	return newClause("", &expr.Limit{Rate: uint64(perSecond), Unit: expr.LimitTimeSecond, Burst: perSecond})
}

func tcpFlags(mask, want byte) clause {
	flags := transportField(1, 13, 1)
	return newClause("", flags, masked([]byte{mask}), equals([]byte{want}))
}
