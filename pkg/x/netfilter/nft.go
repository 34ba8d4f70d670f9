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
	// pin is nil unless the table came from Pin.
	pin *version
}

// Request makes a request about the table, whose name is attribute 1 of every object.
func (t NFT) Request(kind uint8, attributes ...netlink.Attribute) Message {
	return Nftables(kind, t.Family, append([]netlink.Attribute{Text(unix.NFTA_RULE_TABLE, t.Name)}, attributes...)...)
}

// describe returns nil if the chain does not exist.
func (t NFT) describe(chain string) (Attributes, error) {
	if t.WasAbsent() {
		return nil, nil
	}
	answer, err := t.Conn.Get(t.Request(unix.NFT_MSG_GETCHAIN, Text(unix.NFTA_CHAIN_NAME, chain)))
	if Absent(err) {
		return nil, nil
	}
	return answer, err
}

// itemsPerDeadlineCheck lets a short dump finish even after its deadline.
const itemsPerDeadlineCheck = 4096

// dumpOnce asks for one dump, and gives it up at the deadline.
func (t NFT) dumpOnce(ctx context.Context, request Message, visit Visitor) error {
	late, items := false, 0
	err := t.Conn.Dump(request, func(item Attributes, interrupted bool) bool {
		items++
		late = items%itemsPerDeadlineCheck == 0 && ctx.Err() != nil
		return visit(item, interrupted) && !late
	})
	switch {
	case late:
		problem := fmt.Sprintf("the kernel had listed only %d items of table %s at the deadline", items, t.Name)
		return cause.New(cause.CommandTimeout, problem).WithRemedy(`raise "timeout" and "teardownTimeout"`)
	case Absent(err):
		return nil
	}
	return err
}

func (t NFT) neverComplete() error {
	return cause.Wrap(cause.LockTimeout, fmt.Errorf("table %s: %w, each time", t.Name, ErrInterrupted))
}

// firstLook is the length at which RawRules first asks whether it has enough.
// Leaving a dump costs a socket, which a short chain is not worth.
const firstLook = 8

// RawRules returns a chain's rules; none if it does not exist. If enough is not
// nil, it is shown the head of a long chain now and then, and can end the list there.
func (t NFT) RawRules(ctx context.Context, chain string, enough func(head []*RawRule) bool) ([]*RawRule, error) {
	table, m := absentTable, merger{family: t.Family}
	if t.pin != nil {
		table = t.pin.table
	}
	request := t.Request(unix.NFT_MSG_GETRULE, Text(unix.NFTA_RULE_CHAIN, chain))
	if enough != nil {
		t.Conn = t.Conn.inSmallParts()
	}
	var doubtfulEnd *RawRule
	for range retry.Attempts(ctx) {
		m.restart()
		complete, look := true, firstLook
		err := t.dumpOnce(ctx, request, func(item Attributes, interrupted bool) bool {
			complete = m.add(item, interrupted) && complete
			if enough == nil || !complete || len(m.list) < look {
				return true
			}
			look *= 2
			return !enough(m.list)
		})
		if err != nil && !errors.Is(err, ErrInterrupted) {
			return nil, err
		}
		if m.interrupted {
			// The merger goes by handles, which mean other rules in a table that was replaced.
			now, err := t.handle()
			if err != nil {
				return nil, err
			}
			if now != table {
				table, m, complete = now, merger{family: t.Family}, false
			}
		}
		if !complete {
			continue
		}
		// A writer that never rests interrupts every dump's end. Had it cut one short, the next would end elsewhere.
		last := len(m.list) - 1
		if err == nil || last >= 0 && m.list[last] == doubtfulEnd {
			return m.list, nil
		} else if last >= 0 {
			doubtfulEnd = m.list[last]
		}
	}
	return nil, t.neverComplete()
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
	use := int(described.NumberOf(unix.NFTA_CHAIN_USE))
	raw, err := t.RawRules(ctx, name, nil)
	rules := make([]Rule, len(raw))
	for i, rule := range raw {
		rules[i] = rule.Decode()
	}
	return &Chain{Rules: rules, References: use - len(rules)}, err
}

// Names implements Table. The kernel sends the chains of every table in the family.
func (t NFT) Names(ctx context.Context) (names []string, err error) {
	list := chainList{next: map[chainKey]listedChain{}}
	for range retry.Attempts(ctx) {
		list.last = chainKey{}
		err := t.dumpOnce(ctx, t.Request(unix.NFT_MSG_GETCHAIN), list.add)
		if err == nil {
			list.end()
		} else if !errors.Is(err, ErrInterrupted) {
			return nil, err
		}
		if chains, complete := list.of(t.Name); complete {
			for _, chain := range chains {
				names = append(names, chain.TextOf(unix.NFTA_CHAIN_NAME))
			}
			return names, nil
		}
	}
	return nil, t.neverComplete()
}

// HasRules implements Table.
func (t NFT) HasRules() (found bool, err error) {
	err = t.Conn.Dump(t.Request(unix.NFT_MSG_GETRULE), func(Attributes, bool) bool {
		found = true
		return false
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
	elements, err := t.elements(ctx, set)
	for _, element := range elements {
		pairs = append(pairs, PortPair{
			Key:   uint16(element.DataOf(unix.NFTA_SET_ELEM_KEY).Number()),
			Value: uint16(element.DataOf(unix.NFTA_SET_ELEM_DATA).Number()),
		})
	}
	return pairs, err
}

// elements looks for no gaps: our own sets are constant, and others' are read only for a diagnosis.
func (t NFT) elements(ctx context.Context, set string) ([]Attributes, error) {
	request := t.Request(unix.NFT_MSG_GETSETELEM, Text(unix.NFTA_SET_ELEM_LIST_SET, set))
	for range retry.Attempts(ctx) {
		var elements []Attributes
		err := t.dumpOnce(ctx, request, func(item Attributes, _ bool) bool {
			for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				elements = append(elements, element)
			}
			return true
		})
		if !errors.Is(err, ErrInterrupted) {
			return elements, err
		}
	}
	return nil, t.neverComplete()
}
