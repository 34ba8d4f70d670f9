package netfilter

import (
	"context"
	"errors"
	"fmt"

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

// request starts with the table's name, which is attribute 1 of every object.
func (t NFT) request(kind uint8) Message {
	return Nftables(kind, t.Family, Attributes{}.AddText(unix.NFTA_RULE_TABLE, t.Name))
}

// describe returns nil if the chain does not exist.
func (t NFT) describe(chain string) (Attributes, error) {
	request := t.request(unix.NFT_MSG_GETCHAIN)
	request.Attributes = request.Attributes.AddText(unix.NFTA_CHAIN_NAME, chain)
	answer, err := t.Conn.Get(request)
	if Absent(err) {
		return nil, nil
	}
	return answer, err
}

// itemsPerLook is how often a dump looks at its deadline. A short one is let finish.
const itemsPerLook = 4096

// dump reads until it gets a whole answer. Each try starts with restart, and is
// whole unless visit or the dump's end says otherwise.
func (t NFT) dump(ctx context.Context, request Message, restart func(), visit func(item Attributes, seam bool) (whole bool)) error {
	for range retry.Attempts(ctx) {
		restart()
		whole, late, items := true, false, 0
		err := t.Conn.Dump(request, func(item Attributes, seam bool) bool {
			// For chains, the kernel sends every table's.
			if item.Get(unix.NFTA_RULE_TABLE).Text() == t.Name {
				whole = visit(item, seam) && whole
			} else if seam {
				whole = false
			}
			items++
			late = items%itemsPerLook == 0 && ctx.Err() != nil
			return !late
		})
		switch {
		case late:
			return cause.New(cause.CommandTimeout, fmt.Sprintf("the kernel had listed only %d items of table %s at the deadline", items, t.Name)).
				WithRemedy(`raise "timeout" and "teardownTimeout", or set "backend" to "nftables" for pods with this many ports`)
		case Absent(err), err == nil && whole:
			return nil
		case err != nil && !errors.Is(err, ErrInterrupted):
			return err
		}
	}
	return cause.Wrap(cause.LockTimeout, fmt.Errorf("table %s: %w, each time", t.Name, ErrInterrupted))
}

func (t NFT) dumpRules(ctx context.Context, request Message) ([]*link, error) {
	s := stitcher{family: t.Family}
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
	request := t.request(unix.NFT_MSG_GETRULE)
	request.Attributes = request.Attributes.AddText(unix.NFTA_RULE_CHAIN, name)
	links, err := t.dumpRules(ctx, request)
	rules := make([]Rule, 0, len(links))
	for _, l := range links {
		if l.chain == name { // before Linux 4.5 the kernel sends every chain's
			rules = append(rules, l.Rule)
		}
	}
	return &Chain{Rules: rules, References: use - len(rules)}, err
}

// Rules returns the rules of every chain that has any.
func (t NFT) Rules(ctx context.Context) (map[string][]*Rule, error) {
	links, err := t.dumpRules(ctx, t.request(unix.NFT_MSG_GETRULE))
	rules := map[string][]*Rule{}
	for _, l := range links {
		rules[l.chain] = append(rules[l.chain], &l.Rule)
	}
	return rules, err
}

// Names implements Table.
func (t NFT) Names(ctx context.Context) (names []string, err error) {
	err = t.dump(ctx, t.request(unix.NFT_MSG_GETCHAIN), func() { names = nil }, func(item Attributes, seam bool) bool {
		names = append(names, item.Get(unix.NFTA_CHAIN_NAME).Text())
		return !seam
	})
	return names, err
}

// HasRules implements Table.
func (t NFT) HasRules() (found bool, err error) {
	err = t.Conn.Dump(t.request(unix.NFT_MSG_GETRULE), func(item Attributes, _ bool) bool {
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
	request := t.request(unix.NFT_MSG_GETSETELEM)
	request.Attributes = request.Attributes.AddText(unix.NFTA_SET_ELEM_LIST_SET, set)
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
