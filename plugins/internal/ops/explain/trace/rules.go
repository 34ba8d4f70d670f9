package trace

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// The chains whose one rule tells what conntrack made of a packet.
const (
	untrackedChain = "untracked"
	knownFlowChain = "known_flow"
)

// replyChain starts the trace of a reply whose client was masqueraded to another port.
const replyChain = "reply"

const afterConntrack = -199

// The limits, in packets a second, keep a busy port from flooding the socket.
const (
	requestsPerSecond = 10
	repliesPerSecond  = 100
)

// ruleset writes the trace's table. No rule has a verdict, and each one that
// starts a trace depends on a set whose elements time out.
type ruleset struct {
	Selector
	conn  *nftables.Conn
	table *nftables.Table
	// addresses has the selector's addresses, by family.
	addresses map[netfilter.Family]*nftables.Set
	// clients has the source ports of the traced requests.
	clients *nftables.Set
}

func (r *ruleset) write(lifetime time.Duration) error {
	if err := r.addSets(lifetime); err != nil {
		return err
	}
	for _, checkpoint := range allCheckpoints() {
		chain := r.addChain(checkpoint.chain(), checkpoint.Hook, checkpoint.priority(), "")
		if checkpoint.Stage == First && (checkpoint.Hook == Prerouting || checkpoint.Hook == Output) {
			r.traceRequests(chain)
		}
		if checkpoint.Stage == First && checkpoint.Hook == Prerouting {
			r.traceRepliesByAddress(chain)
		}
	}
	r.traceRepliesByConntrack(r.addChain(replyChain, Prerouting, afterConntrack, ""))

	const untracked, confirmed = expr.CtStateBitUNTRACKED, 1 << 3 // IPS_CONFIRMED
	r.addRule(r.addChain(untrackedChain, Prerouting, afterConntrack, ""), r.toPort(), conntrackHas(expr.CtKeySTATE, untracked))
	r.addRule(r.addChain(knownFlowChain, Prerouting, afterConntrack, ""), r.toPort(), conntrackHas(expr.CtKeySTATUS, confirmed))
	return r.conn.Flush()
}

// writeIngress starts the trace earlier if somebody filters at ingress, which
// comes before prerouting and needs a chain for each interface.
func (r *ruleset) writeIngress() error {
	chains, err := r.conn.ListChains()
	if err != nil || !slices.ContainsFunc(chains, isIngress) {
		return err
	}
	links, err := net.Interfaces()
	for _, link := range links {
		if addresses, _ := link.Addrs(); slices.ContainsFunc(addresses, isGlobal) {
			r.traceRequests(r.addChain(ingressPrefix+link.Name, Ingress, Checkpoint{Stage: First}.priority(), link.Name))
		}
	}
	if err != nil {
		return err
	}
	return r.conn.Flush()
}

const ingressPrefix = "ingress_"

func isIngress(chain *nftables.Chain) bool {
	if chain.Hooknum == nil {
		return false
	}
	return Hook(*chain.Hooknum) == Ingress || chain.Table.Family == nftables.TableFamilyNetdev && *chain.Hooknum == unix.NF_NETDEV_INGRESS
}

func isGlobal(address net.Addr) bool {
	subnet, ok := address.(*net.IPNet)
	return ok && subnet.IP.IsGlobalUnicast()
}

func (r *ruleset) addSets(lifetime time.Duration) error {
	r.addresses = map[netfilter.Family]*nftables.Set{
		netfilter.IPv4: {Table: r.table, Name: "addresses_v4", KeyType: nftables.TypeIPAddr, HasTimeout: true, Timeout: lifetime},
		netfilter.IPv6: {Table: r.table, Name: "addresses_v6", KeyType: nftables.TypeIP6Addr, HasTimeout: true, Timeout: lifetime},
	}
	for family, set := range r.addresses {
		var elements []nftables.SetElement
		for _, address := range r.Addresses {
			if FamilyOf(address) == family {
				elements = append(elements, nftables.SetElement{Key: address.AsSlice()})
			}
		}
		if err := r.conn.AddSet(set, elements); err != nil {
			return err
		}
	}
	r.clients = &nftables.Set{Table: r.table, Name: "clients", KeyType: nftables.TypeInetService, Dynamic: true, HasTimeout: true, Timeout: 2 * replyTime}
	return r.conn.AddSet(r.clients, nil)
}

func (r *ruleset) addChain(name string, hook Hook, priority int32, device string) *nftables.Chain {
	return r.conn.AddChain(&nftables.Chain{
		Table: r.table, Name: name, Type: nftables.ChainTypeFilter, Device: device,
		Hooknum: new(nftables.ChainHook(hook)), Priority: new(nftables.ChainPriority(priority)),
	})
}

func (r *ruleset) addRule(chain *nftables.Chain, clauses ...clause) {
	r.conn.AddRule(&nftables.Rule{Table: r.table, Chain: chain, Exprs: slices.Concat(clauses...)})
}

func (r *ruleset) traceRequests(chain *nftables.Chain) {
	for family, addresses := range r.addresses {
		var from, opening clause
		if r.From.IsValid() {
			if FamilyOf(r.From) != family {
				continue
			}
			from = equals(loadSource(family), r.From.AsSlice())
		}
		if r.Protocol == unix.IPPROTO_TCP {
			opening = masked(loadTransport(tcpFlagsOffset, 1), []byte{tcpSYN | tcpACK}, expr.CmpOpEq, []byte{tcpSYN})
		}
		remember := clause{loadTransport(0, 2), &expr.Dynset{SrcRegKey: 1, SetName: r.clients.Name, SetID: r.clients.ID, Operation: unix.NFT_DYNSET_OP_UPDATE}}
		r.addRule(chain, inFamily(family), r.toPort(), inSet(loadDest(family), addresses), from, opening, limit(requestsPerSecond), remember, startTrace())
	}
}

// traceRepliesByAddress works ahead of conntrack, and so sees a drop in the raw table.
func (r *ruleset) traceRepliesByAddress(chain *nftables.Chain) {
	for _, target := range r.Targets {
		family := FamilyOf(target.Addr())
		r.addRule(chain, inFamily(family), r.inProtocol(), equals(loadSource(family), target.Addr().AsSlice()),
			equals(loadTransport(0, 2), portBytes(target.Port())), inSet(loadTransport(2, 2), r.clients), limit(repliesPerSecond), startTrace())
	}
}

func (r *ruleset) traceRepliesByConntrack(chain *nftables.Chain) {
	const reply = 1 // IP_CT_DIR_REPLY
	r.addRule(chain, r.inProtocol(), equals(loadConntrack(expr.CtKeyDIRECTION), []byte{reply}),
		equals(loadConntrack(expr.CtKeyPROTODST), portBytes(r.Port)), inSet(loadConntrack(expr.CtKeyPROTOSRC), r.clients),
		limit(repliesPerSecond), startTrace())
}

// clause is the expressions of one match or statement. All use register 1.
type clause []expr.Any

func (r *ruleset) inProtocol() clause {
	return equals(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, []byte{r.Protocol})
}

func (r *ruleset) toPort() clause {
	return append(r.inProtocol(), equals(loadTransport(2, 2), portBytes(r.Port))...)
}

func inFamily(family netfilter.Family) clause {
	return equals(&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, []byte{byte(family)})
}

func conntrackHas(key expr.CtKey, bit uint32) clause {
	return masked(loadConntrack(key), binary.NativeEndian.AppendUint32(nil, bit), expr.CmpOpNeq, make([]byte, 4))
}

func equals(load expr.Any, value []byte) clause {
	return clause{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

func masked(load expr.Any, mask []byte, op expr.CmpOp, value []byte) clause {
	return clause{
		load,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

func inSet(load expr.Any, set *nftables.Set) clause {
	return clause{load, &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID}}
}

func limit(perSecond uint32) clause {
	return clause{&expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(perSecond), Unit: expr.LimitTimeSecond, Burst: perSecond}}
}

func startTrace() clause {
	return clause{&expr.Immediate{Register: 1, Data: []byte{1}}, &expr.Meta{Key: expr.MetaKeyNFTRACE, Register: 1, SourceRegister: true}}
}

func loadConntrack(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, Register: 1} }

func loadTransport(offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

func loadSource(family netfilter.Family) expr.Any {
	offset, length := netfilter.AddressLayout(family)
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: length}
}

func loadDest(family netfilter.Family) expr.Any {
	offset, length := netfilter.AddressLayout(family)
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset + length, Len: length}
}

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

// FamilyOf returns an address's family.
func FamilyOf(address netip.Addr) netfilter.Family {
	if address.Is4() {
		return netfilter.IPv4
	}
	return netfilter.IPv6
}
