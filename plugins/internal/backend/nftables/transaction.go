package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	// portType is nft's number for inet_service.
	portType = 13
	// elementsPerMessage keeps a list of elements within an attribute's 16-bit length.
	elementsPerMessage = 2048

	tooLargeRemedy = "a change this large needs CAP_NET_ADMIN outside a user namespace, or a larger net.core.wmem_max"
)

// Transaction is a batch of changes to one table.
type Transaction struct {
	table    netfilter.NFT
	messages []netfilter.Message
	// commands say the same as the messages, in nft's language.
	commands []command
	sets     uint32
	// hasHandles is true if a message names a rule by its handle.
	hasHandles bool
	// features are clauses that the messages need and a kernel may lack, one for each module.
	features []clause
	err      error
}

type command struct {
	verb string
	// operands follow the table's name.
	operands []any
}

// NewTransaction returns an empty transaction. One that will name a rule by its
// handle needs a table that was pinned before the rule was read.
func NewTransaction(table netfilter.NFT) *Transaction { return &Transaction{table: table} }

func (t *Transaction) request(kind uint8, flags netlink.HeaderFlags, attributes ...netlink.Attribute) {
	message := t.table.Request(kind, attributes...)
	message.Flags = flags
	t.messages = append(t.messages, message)
}

// describe adds a command to the script. Its operands are formatted only if it is printed.
func (t *Transaction) describe(verb string, operands ...any) {
	t.commands = append(t.commands, command{verb, operands})
}

// DeleteRule deletes a rule by its handle.
func (t *Transaction) DeleteRule(chain string, handle uint64) {
	t.hasHandles = true
	t.describe("delete rule", chain, "handle", handle)
	t.request(unix.NFT_MSG_DELRULE, 0,
		netfilter.Text(unix.NFTA_RULE_CHAIN, chain), netfilter.Uint64(unix.NFTA_RULE_HANDLE, handle))
}

// FlushChain deletes all of a chain's rules.
func (t *Transaction) FlushChain(chain string) {
	t.describe("flush chain", chain)
	t.request(unix.NFT_MSG_DELRULE, 0, netfilter.Text(unix.NFTA_RULE_CHAIN, chain))
}

// DeleteChain deletes an empty chain that nothing jumps to.
func (t *Transaction) DeleteChain(chain string) {
	t.describe("delete chain", chain)
	t.request(unix.NFT_MSG_DELCHAIN, 0, netfilter.Text(unix.NFTA_CHAIN_NAME, chain))
}

func (t *Transaction) addTable() {
	t.describe("add table")
	t.request(unix.NFT_MSG_NEWTABLE, netlink.Create)
}

func (t *Transaction) addChain(c chain) {
	text, attributes := c.name, []netlink.Attribute{netfilter.Text(unix.NFTA_CHAIN_NAME, c.name)}
	if c.kind == "nat" {
		t.need(natChains)
	}
	if c.kind != "" {
		text += fmt.Sprintf(" { type %s hook %s priority %d; }", c.kind, c.hookName, c.priority)
		attributes = append(attributes, netfilter.Text(unix.NFTA_CHAIN_TYPE, c.kind), netfilter.Nested(unix.NFTA_CHAIN_HOOK,
			netfilter.Uint32(unix.NFTA_HOOK_HOOKNUM, c.hook), netfilter.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(c.priority))))
	}
	// Exclusive, so that a race with stock fails and is read again, rather than doubling the jumps.
	t.describe("create chain", text)
	t.request(unix.NFT_MSG_NEWCHAIN, netlink.Create|netlink.Excl, attributes...)
}

func (t *Transaction) appendRule(chain string, r rule) {
	t.addRule("add rule", netlink.Append, chain, 0, r)
}

// insertRule puts the rule right behind the one that has the handle; with 0, at the head of the chain.
func (t *Transaction) insertRule(chain string, behind uint64, r rule) {
	if behind == 0 {
		t.addRule("insert rule", 0, chain, 0, r)
	} else {
		t.addRule("add rule", netlink.Append, chain, behind, r)
	}
}

// addRule puts the rule beside the one that has the handle, or else at an end of the chain.
func (t *Transaction) addRule(verb string, flags netlink.HeaderFlags, chain string, handle uint64, r rule) {
	var list []netlink.Attribute
	for _, clause := range r.clauses {
		if clause.module != "" {
			t.need(clause)
		}
		if clause.lookup != nil {
			t.addSet(clause.lookup, clause.ports)
		}
		for _, expression := range clause.expressions {
			encoded, err := marshal(t.table.Family, expression)
			t.err = errors.Join(t.err, err)
			list = append(list, netfilter.Bytes(unix.NFTA_LIST_ELEM|netlink.Nested, encoded))
		}
	}
	attributes := []netlink.Attribute{
		netfilter.Text(unix.NFTA_RULE_CHAIN, chain),
		netfilter.Nested(unix.NFTA_RULE_EXPRESSIONS, list...),
	}
	if r.comment != "" {
		comment := userdata.AppendString(nil, userdata.TypeComment, r.comment)
		attributes = append(attributes, netfilter.Bytes(unix.NFTA_RULE_USERDATA, comment))
	}
	if handle != 0 {
		t.hasHandles = true
		attributes = append(attributes, netfilter.Uint64(unix.NFTA_RULE_POSITION, handle))
		chain = fmt.Sprint(chain, " position ", handle)
	}
	t.describe(verb, chain, r)
	t.request(unix.NFT_MSG_NEWRULE, netlink.Create|flags, attributes...)
}

// addSet makes an anonymous set or map, which goes with its rule, and points the lookup at it.
func (t *Transaction) addSet(lookup *expr.Lookup, ports []netfilter.PortPair) {
	lookup.SetName = "__set%d" // the kernel numbers it
	var flags uint32 = unix.NFT_SET_ANONYMOUS | unix.NFT_SET_CONSTANT
	more := []netlink.Attribute{setSize(len(ports))}
	if lookup.IsDestRegSet {
		lookup.SetName, flags = "__map%d", flags|unix.NFT_SET_MAP
		more = append(more, netfilter.Uint32(unix.NFTA_SET_DATA_TYPE, portType), netfilter.Uint32(unix.NFTA_SET_DATA_LEN, 2))
	}
	t.declareSet(lookup.SetName, flags, portType, 2, more...)
	lookup.SetID = t.sets

	for some := range slices.Chunk(ports, elementsPerMessage) {
		list := make([]netlink.Attribute, len(some))
		for i, pair := range some {
			if lookup.IsDestRegSet {
				list[i] = element(wireOrder(pair.Key), dataValue(unix.NFTA_SET_ELEM_DATA, wireOrder(pair.Value)))
			} else {
				list[i] = element(wireOrder(pair.Key))
			}
		}
		t.request(unix.NFT_MSG_NEWSETELEM, netlink.Create, netfilter.Text(unix.NFTA_SET_ELEM_LIST_SET, lookup.SetName),
			netfilter.Uint32(unix.NFTA_SET_ELEM_LIST_SET_ID, lookup.SetID),
			netfilter.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list...))
	}
}

// declareSet adds a set, whose ID in the batch is then t.sets.
func (t *Transaction) declareSet(name string, flags, keyType, keyLength uint32, more ...netlink.Attribute) {
	t.sets++
	t.request(unix.NFT_MSG_NEWSET, netlink.Create, append(more,
		netfilter.Text(unix.NFTA_SET_NAME, name),
		netfilter.Uint32(unix.NFTA_SET_ID, t.sets),
		netfilter.Uint32(unix.NFTA_SET_FLAGS, flags),
		netfilter.Uint32(unix.NFTA_SET_KEY_TYPE, keyType),
		netfilter.Uint32(unix.NFTA_SET_KEY_LEN, keyLength))...)
}

func setSize(size int) netlink.Attribute {
	return netfilter.Nested(unix.NFTA_SET_DESC, netfilter.Uint32(unix.NFTA_SET_DESC_SIZE, uint32(size)))
}

// element is one of a set or, with data, of a map.
func element(key []byte, data ...netlink.Attribute) netlink.Attribute {
	return netfilter.Nested(unix.NFTA_LIST_ELEM, append(data, dataValue(unix.NFTA_SET_ELEM_KEY, key))...)
}

func dataValue(kind uint16, value []byte) netlink.Attribute {
	return netfilter.Nested(kind, netfilter.Bytes(unix.NFTA_DATA_VALUE, value))
}

// changeElement adds an element to a named set, or deletes it.
func (t *Transaction) changeElement(kind uint8, flags netlink.HeaderFlags, set string, element netlink.Attribute) {
	t.request(kind, flags,
		netfilter.Text(unix.NFTA_SET_ELEM_LIST_SET, set), netfilter.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, element))
}

// String gives the transaction as a script for nft.
func (t *Transaction) String() string {
	var script strings.Builder
	for _, c := range t.commands {
		words := append([]any{c.verb, t.table.Family.Keyword(), t.table.Name}, c.operands...)
		fmt.Fprintln(&script, words...)
	}
	return script.String()
}

// Commit implements hostport.Transaction.
func (t *Transaction) Commit(ctx context.Context) (err error) {
	switch {
	case len(t.messages) == 0 || t.err != nil:
		return t.err
	case t.hasHandles:
		err = t.table.CommitWithHandles(ctx, t.messages)
	default:
		err = t.table.Conn.Commit(t.messages)
	}
	if !cause.Is(err, cause.Unknown) {
		return err
	}
	if netfilter.Refused(err, unix.ENOENT, unix.EOPNOTSUPP, unix.EAFNOSUPPORT) {
		if missing := t.missingModule(); missing != nil {
			return missing
		}
	}
	// An object that came or went, or got a new reference, since the table was read.
	if netfilter.Refused(err, unix.ENOENT, unix.EEXIST, unix.EBUSY) {
		if changed := t.table.ChangedSincePin(); changed != nil {
			return changed
		}
	}
	return t.refusal(err)
}

func (t *Transaction) refusal(err error) error {
	err = fmt.Errorf("the kernel refused a change to table %s %s: %w", t.table.Family.Keyword(), t.table.Name, err)
	switch {
	case errors.Is(err, unix.EMSGSIZE):
		return cause.Wrap(cause.PermissionDenied, err).WithRemedy(tooLargeRemedy)
	case netfilter.Refused(err, unix.EOPNOTSUPP, unix.EAFNOSUPPORT):
		return cause.Wrap(cause.KernelUnsupported, err)
	}
	return cause.Of(err)
}

// TwoSteps joins two transactions, as when a program must write new rules and the old ones
// are deleted by handle. New rules come first, so no packet misses its port in between, and
// the old ones still name their owner if the second step is never taken.
type TwoSteps struct{ First, Second hostport.Transaction }

func (s TwoSteps) String() string { return s.First.String() + s.Second.String() }

// Commit implements hostport.Transaction.
func (s TwoSteps) Commit(ctx context.Context) error {
	if err := s.First.Commit(ctx); err != nil {
		return err
	}
	return s.Second.Commit(ctx)
}
