package netfilter

import (
	"context"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// NFT is a table in nf_tables: one of iptables-nft's, or a native one. Each
// method asks the kernel anew, and only for what it returns.
type NFT struct {
	Conn   *Conn
	Family Family
	Name   string
}

// Request makes a request about the table, whose name is attribute 1 of every object.
func (t NFT) Request(kind uint8, attributes ...netlink.Attribute) Message {
	return Nftables(kind, t.Family, append([]netlink.Attribute{Text(unix.NFTA_RULE_TABLE, t.Name)}, attributes...)...)
}

// describe returns nil if the chain does not exist.
func (t NFT) describe(chain string) (Attributes, error) {
	answer, err := t.Conn.Get(t.Request(unix.NFT_MSG_GETCHAIN, Text(unix.NFTA_CHAIN_NAME, chain)))
	if Absent(err) {
		return nil, nil
	}
	return answer, err
}

// itemsPerDeadlineCheck lets a short dump finish even after its deadline.
const itemsPerDeadlineCheck = 4096

// dump reads until it gets a complete answer. Each try starts with restart, and is
// complete unless visit or the dump's end says otherwise.
func (t NFT) dump(ctx context.Context, request Message, restart func(), visit func(item Attributes, interrupted bool) (complete bool)) error {
	for range retry.Attempts(ctx) {
		restart()
		complete, late, items := true, false, 0
		err := t.Conn.Dump(request, func(item Attributes, interrupted bool) bool {
			// For chains, the kernel sends every table's.
			if item.Get(unix.NFTA_RULE_TABLE).Text() == t.Name {
				complete = visit(item, interrupted) && complete
			} else if interrupted {
				complete = false
			}
			items++
			late = items%itemsPerDeadlineCheck == 0 && ctx.Err() != nil
			return !late
		})
		switch {
		case late:
			return cause.New(cause.CommandTimeout, fmt.Sprintf("the kernel had listed only %d items of table %s at the deadline", items, t.Name)).
				WithRemedy(`raise "timeout" and "teardownTimeout", or set "backend" to "nftables" for pods with this many ports`)
		case Absent(err), err == nil && complete:
			return nil
		case err != nil && !errors.Is(err, ErrInterrupted):
			return err
		}
	}
	return cause.Wrap(cause.LockTimeout, fmt.Errorf("table %s: %w, each time", t.Name, ErrInterrupted))
}

func (t NFT) dumpRules(ctx context.Context, request Message) ([]*dumpedRule, error) {
	s := merger{family: t.Family}
	err := t.dump(ctx, request, s.restart, s.add)
	return s.list, err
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
	dumped, err := t.dumpRules(ctx, t.Request(unix.NFT_MSG_GETRULE, Text(unix.NFTA_RULE_CHAIN, name)))
	rules := make([]Rule, 0, len(dumped))
	for _, l := range dumped {
		if l.chain == name { // before Linux 4.5 the kernel sends every chain's
			rules = append(rules, l.Rule)
		}
	}
	return &Chain{Rules: rules, References: use - len(rules)}, err
}

// Rules returns the rules of every chain that has any.
func (t NFT) Rules(ctx context.Context) (map[string][]*Rule, error) {
	dumped, err := t.dumpRules(ctx, t.Request(unix.NFT_MSG_GETRULE))
	rules := map[string][]*Rule{}
	for _, l := range dumped {
		rules[l.chain] = append(rules[l.chain], &l.Rule)
	}
	return rules, err
}

// Names implements Table.
func (t NFT) Names(ctx context.Context) (names []string, err error) {
	err = t.dump(ctx, t.Request(unix.NFT_MSG_GETCHAIN), func() { names = nil }, func(item Attributes, interrupted bool) bool {
		names = append(names, item.Get(unix.NFTA_CHAIN_NAME).Text())
		return !interrupted
	})
	return names, err
}

// HasRules implements Table.
func (t NFT) HasRules() (found bool, err error) {
	err = t.Conn.Dump(t.Request(unix.NFT_MSG_GETRULE), func(item Attributes, _ bool) bool {
		found = item.Get(unix.NFTA_RULE_TABLE).Text() == t.Name
		return !found
	})
	if Absent(err) || errors.Is(err, ErrInterrupted) {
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
	request := t.Request(unix.NFT_MSG_GETSETELEM, Text(unix.NFTA_SET_ELEM_LIST_SET, set))
	err = t.dump(ctx, request, func() { pairs = pairs[:0] }, func(item Attributes, _ bool) bool {
		for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			pairs = append(pairs, PortPair{
				Key:   uint16(element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE).Number()),
				Value: uint16(element.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VALUE).Number()),
			})
		}
		return true // the sets that are read are constant
	})
	return pairs, err
}
