package nftables

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	// statusDNAT is IPS_DST_NAT, and original is IP_CT_DIR_ORIGINAL.
	statusDNAT = 1 << 5
	original   = 0
	// ipv4Type and ipv6Type are nft's numbers for addresses.
	ipv4Type, ipv6Type = 7, 8
)

// marshal encodes ct's direction itself. The library leaves it out for some keys,
// and for the others gives it a length that the kernel complains of in its log.
func marshal(family netfilter.Family, expression expr.Any) ([]byte, error) {
	ct, ok := expression.(*expr.Ct)
	if !ok || ct.Key == expr.CtKeySTATUS || ct.Key == expr.CtKeyDIRECTION || ct.Key == expr.CtKeyLABELS {
		return expr.Marshal(byte(family), expression)
	}
	return netlink.MarshalAttributes([]netlink.Attribute{netfilter.Text(unix.NFTA_EXPR_NAME, "ct"), netfilter.Nested(unix.NFTA_EXPR_DATA,
		netfilter.Uint32(unix.NFTA_CT_KEY, uint32(ct.Key)), netfilter.Uint32(unix.NFTA_CT_DREG, ct.Register),
		netfilter.Bytes(unix.NFTA_CT_DIRECTION, []byte{original}))})
}

// conntrack loads a key; that of the original direction if each has one.
func conntrack(key expr.CtKey) expr.Any { return &expr.Ct{Key: key, Register: 1} }

var isTranslatedRequest = newClause("ct status dnat ct direction original",
	conntrack(expr.CtKeySTATUS), masked(hostOrder(statusDNAT)), compare(expr.CmpOpNeq, hostOrder(0)),
	conntrack(expr.CtKeyDIRECTION), equals([]byte{original}))

func originalPortIn(first, last uint16) clause {
	text := "ct original proto-dst " + hostport.Span(first, int(last-first)+1)
	return newClause(text, conntrack(expr.CtKeyPROTODST), isBetween(first, last))
}

func originalDest(like netip.Addr) (name string, load expr.Any) {
	if xtables.FamilyOf(like) == xtables.IPv6 {
		return "ct original ip6 daddr", conntrack(unix.NFT_CT_DST_IP6)
	}
	return "ct original ip daddr", conntrack(unix.NFT_CT_DST_IP)
}

func originalDestIs(hostIP netip.Addr) clause {
	if !hostIP.IsValid() {
		return clause{}
	}
	name, load := originalDest(hostIP)
	return newClause(fmt.Sprint(name, " ", hostIP), load, equals(hostIP.AsSlice()))
}

func originalDestIsLocal(like netip.Addr) clause {
	name, load := originalDest(like)
	return newClause(name+" @"+localSet, load, &expr.Lookup{SourceRegister: 1, SetName: localSet})
}

func rememberLocalDest(like netip.Addr) clause {
	name, load := address(like, 1)
	return newClause(fmt.Sprintf("add @%s { %s }", localSet, name), load, &expr.Dynset{SrcRegKey: 1, SetName: localSet, Operation: unix.NFT_DYNSET_OP_ADD})
}

func jumpToPodChain(like netip.Addr) clause {
	name, load := address(like, 1)
	return newClause(name+" vmap @"+podsMap, load, &expr.Lookup{SourceRegister: 1, DestRegister: unix.NFT_REG_VERDICT, IsDestRegSet: true, SetName: podsMap})
}

// addFenceTable declares the table and its sets, which may exist.
func (t *Transaction) addFenceTable(like netip.Addr) {
	keyName, keyType := "ipv4_addr", uint32(ipv4Type)
	if like.Is6() {
		keyName, keyType = "ipv6_addr", ipv6Type
	}
	keyLength := uint32(like.BitLen() / 8)
	t.addTable()
	t.describe("add set", fmt.Sprintf("%s { type %s; size 65535; flags dynamic; }", localSet, keyName))
	t.declareSet(localSet, unix.NFT_SET_EVAL, keyType, keyLength, setSize(65535))
	t.describe("add map", fmt.Sprintf("%s { type %s : verdict; }", podsMap, keyName))
	t.declareSet(podsMap, unix.NFT_SET_MAP, keyType, keyLength, netfilter.Uint32(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT))
}

// mapAddress adds the element that leads to an address's chain.
func (t *Transaction) mapAddress(address netip.Addr, chain string) {
	const jumpCode = 1<<32 + unix.NFT_JUMP // a negative number, as the kernel's unsigned field holds it
	verdict := netfilter.Nested(unix.NFTA_SET_ELEM_DATA, netfilter.Nested(unix.NFTA_DATA_VERDICT,
		netfilter.Uint32(unix.NFTA_VERDICT_CODE, jumpCode), netfilter.Text(unix.NFTA_VERDICT_CHAIN, chain)))
	t.describe("add element", fmt.Sprintf("%s { %s : jump %s }", podsMap, address, chain))
	t.changeElement(unix.NFT_MSG_NEWSETELEM, 0, podsMap, element(address.AsSlice(), verdict))
}
