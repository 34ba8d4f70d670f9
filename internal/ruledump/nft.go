package ruledump

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/internal/nfnetlink"
	"github.com/portmap-shim/portmap-shim/internal/retry"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// NFT is a table in nf_tables: one of iptables-nft's, or a native one. Each
// method asks the kernel anew, and only for what it returns.
type NFT struct {
	Conn   *nfnetlink.Conn
	Family nfnetlink.Family
	Name   string
}

// request starts with the table's name, which is attribute 1 of every object.
func (t NFT) request(kind uint8) nfnetlink.Message {
	return nfnetlink.Nftables(kind, t.Family, nfnetlink.Attributes{}.AddText(unix.NFTA_RULE_TABLE, t.Name))
}

// describe returns nil if the chain does not exist.
func (t NFT) describe(chain string) (nfnetlink.Attributes, error) {
	request := t.request(unix.NFT_MSG_GETCHAIN)
	request.Attributes = request.Attributes.AddText(unix.NFTA_CHAIN_NAME, chain)
	answer, err := t.Conn.Get(request)
	if nfnetlink.Absent(err) {
		return nil, nil
	}
	return answer, err
}

// dump reads until it gets a consistent answer. It calls restart before each try.
func (t NFT) dump(ctx context.Context, request nfnetlink.Message, restart func(), visit func(nfnetlink.Attributes)) (err error) {
	for range retry.Attempts(ctx) {
		restart()
		err = t.Conn.Dump(request, func(item nfnetlink.Attributes) bool {
			// Before Linux 4.5, and for chains always, the kernel sends every table's.
			if item.Get(unix.NFTA_RULE_TABLE).Text() == t.Name {
				visit(item)
			}
			return true
		})
		switch {
		case nfnetlink.Absent(err):
			return nil
		case !errors.Is(err, nfnetlink.ErrInterrupted):
			return err
		}
	}
	return cause.Wrap(cause.LockTimeout, fmt.Errorf("table %s: %w, each time", t.Name, err))
}

// Has implements Table.
func (t NFT) Has(chain string) (bool, error) {
	answer, err := t.describe(chain)
	return answer != nil, err
}

// Chain implements Table.
func (t NFT) Chain(ctx context.Context, name string) (*Chain, error) {
	described, err := t.describe(name)
	if described == nil {
		return nil, err
	}
	// The kernel counts a chain's rules and the jumps to it together.
	use := int(described.Get(unix.NFTA_CHAIN_USE).Number())
	request := t.request(unix.NFT_MSG_GETRULE)
	request.Attributes = request.Attributes.AddText(unix.NFTA_RULE_CHAIN, name)
	rules := make([]Rule, 0, use)
	err = t.dump(ctx, request, func() { rules = rules[:0] }, func(item nfnetlink.Attributes) {
		if item.Get(unix.NFTA_RULE_CHAIN).Text() == name {
			rules = append(rules, decodeNFT(t.Family, item))
		}
	})
	return &Chain{Rules: rules, References: use - len(rules)}, err
}

// Rules returns the rules of every chain that has any, as of one moment.
func (t NFT) Rules(ctx context.Context) (map[string][]Rule, error) {
	rules := map[string][]Rule{}
	err := t.dump(ctx, t.request(unix.NFT_MSG_GETRULE), func() { clear(rules) }, func(item nfnetlink.Attributes) {
		chain := item.Get(unix.NFTA_RULE_CHAIN).Text()
		rules[chain] = append(rules[chain], decodeNFT(t.Family, item))
	})
	return rules, err
}

// Names implements Table.
func (t NFT) Names(ctx context.Context) (names []string, err error) {
	err = t.dump(ctx, t.request(unix.NFT_MSG_GETCHAIN), func() { names = nil }, func(item nfnetlink.Attributes) {
		names = append(names, item.Get(unix.NFTA_CHAIN_NAME).Text())
	})
	return names, err
}

// HasRules implements Table.
func (t NFT) HasRules() (found bool, err error) {
	err = t.Conn.Dump(t.request(unix.NFT_MSG_GETRULE), func(item nfnetlink.Attributes) bool {
		found = item.Get(unix.NFTA_RULE_TABLE).Text() == t.Name
		return !found
	})
	if nfnetlink.Absent(err) || errors.Is(err, nfnetlink.ErrInterrupted) {
		err = nil
	}
	return found, err
}

// DropsByDefault implements Table.
func (t NFT) DropsByDefault(chain string) (bool, error) {
	described, err := t.describe(chain)
	policy := described.Get(unix.NFTA_CHAIN_POLICY)
	return policy != nil && policy.Number() == verdictDrop, err
}

// PortPair is an element of a set of ports, or of a map from port to port.
type PortPair struct{ Key, Value uint16 }

// Ports returns the elements of a set or map, in no order.
func (t NFT) Ports(ctx context.Context, set string) (pairs []PortPair, err error) {
	request := t.request(unix.NFT_MSG_GETSETELEM)
	request.Attributes = request.Attributes.AddText(unix.NFTA_SET_ELEM_LIST_SET, set)
	err = t.dump(ctx, request, func() { pairs = pairs[:0] }, func(item nfnetlink.Attributes) {
		for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			pairs = append(pairs, PortPair{
				Key:   uint16(element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE).Number()),
				Value: uint16(element.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VALUE).Number()),
			})
		}
	})
	return pairs, err
}
