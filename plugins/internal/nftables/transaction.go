package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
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
	commands []func() string
	sets     uint32
	// adds is true if there is a new rule.
	adds bool
	err  error
}

// NewTransaction returns an empty transaction.
func NewTransaction(table netfilter.NFT) *Transaction { return &Transaction{table: table} }

// send adds a request. The table's name is attribute 1 of every object.
func (t *Transaction) send(kind uint8, flags uint16, attributes netfilter.Attributes) {
	message := netfilter.Nftables(kind, t.table.Family, append(netfilter.Attributes{}.AddText(unix.NFTA_RULE_TABLE, t.table.Name), attributes...))
	message.Flags = flags
	t.messages = append(t.messages, message)
}

func (t *Transaction) say(verb string, rest func() string) {
	t.commands = append(t.commands, func() string {
		return strings.TrimSpace(fmt.Sprintf("%s %s %s %s", verb, familyName(t.table.Family), t.table.Name, rest()))
	})
}

func fixed(text string) func() string { return func() string { return text } }

func inChain(name string) netfilter.Attributes {
	return netfilter.Attributes{}.AddText(unix.NFTA_RULE_CHAIN, name)
}

// DeleteRule deletes a rule by its handle.
func (t *Transaction) DeleteRule(chain string, handle uint64) {
	t.say("delete rule", func() string { return fmt.Sprintf("%s handle %d", chain, handle) })
	t.send(unix.NFT_MSG_DELRULE, 0, inChain(chain).AddUint64(unix.NFTA_RULE_HANDLE, handle))
}

// FlushChain deletes all of a chain's rules.
func (t *Transaction) FlushChain(chain string) {
	t.say("flush chain", fixed(chain))
	t.send(unix.NFT_MSG_DELRULE, 0, inChain(chain))
}

// DeleteChain deletes an empty chain that nothing jumps to.
func (t *Transaction) DeleteChain(chain string) {
	t.say("delete chain", fixed(chain))
	t.send(unix.NFT_MSG_DELCHAIN, 0, netfilter.Attributes{}.AddText(unix.NFTA_CHAIN_NAME, chain))
}

func (t *Transaction) addTable() {
	t.say("add table", fixed(""))
	t.send(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE, nil)
}

func (t *Transaction) addChain(c chain) {
	text, attributes := c.name, netfilter.Attributes{}.AddText(unix.NFTA_CHAIN_NAME, c.name)
	if c.kind != "" {
		text += fmt.Sprintf(" { type %s hook %s priority %d; }", c.kind, c.hookName, c.priority)
		hook := netfilter.Attributes{}.AddUint32(unix.NFTA_HOOK_HOOKNUM, c.hook).AddUint32(unix.NFTA_HOOK_PRIORITY, uint32(c.priority))
		attributes = attributes.AddNested(unix.NFTA_CHAIN_HOOK, hook).AddText(unix.NFTA_CHAIN_TYPE, c.kind)
	}
	// Exclusive, so that a race with stock fails and is read again, rather than doubling the jumps.
	t.say("create chain", fixed(text))
	t.send(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE|unix.NLM_F_EXCL, attributes)
}

func (t *Transaction) appendRule(chain string, r rule) {
	t.addRule("add rule", unix.NLM_F_APPEND, chain, 0, r)
}
func (t *Transaction) insertRule(chain string, r rule) { t.addRule("insert rule", 0, chain, 0, r) }

// addRule puts the rule beside the one that has the handle, or else at an end of the chain.
func (t *Transaction) addRule(verb string, flags uint16, chain string, handle uint64, r rule) {
	var list netfilter.Attributes
	for _, term := range r.terms {
		if term.lookup != nil {
			t.addSet(term.lookup, term.ports)
		}
		for _, expression := range term.expressions {
			encoded, err := expr.Marshal(byte(t.table.Family), expression)
			list, t.err = list.AddNested(unix.NFTA_LIST_ELEM, encoded), errors.Join(t.err, err)
		}
	}
	attributes := inChain(chain).AddNested(unix.NFTA_RULE_EXPRESSIONS, list)
	if r.comment != "" {
		attributes = attributes.Add(unix.NFTA_RULE_USERDATA, userdata.AppendString(nil, userdata.TypeComment, r.comment))
	}
	if handle != 0 {
		attributes, chain = attributes.AddUint64(unix.NFTA_RULE_POSITION, handle), fmt.Sprint(chain, " position ", handle)
	}
	t.adds = true
	t.say(verb, func() string { return chain + " " + r.String() })
	t.send(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|flags, attributes)
}

// addSet makes an anonymous set or map, which goes with its rule, and points the lookup at it.
func (t *Transaction) addSet(lookup *expr.Lookup, ports []netfilter.PortPair) {
	t.sets++
	lookup.SetID, lookup.SetName = t.sets, "__set%d" // the kernel numbers it
	var flags uint32 = unix.NFT_SET_ANONYMOUS | unix.NFT_SET_CONSTANT
	var set netfilter.Attributes
	if lookup.IsDestRegSet {
		lookup.SetName, flags = "__map%d", flags|unix.NFT_SET_MAP
		set = set.AddUint32(unix.NFTA_SET_DATA_TYPE, portType).AddUint32(unix.NFTA_SET_DATA_LEN, 2)
	}
	t.send(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, set.
		AddText(unix.NFTA_SET_NAME, lookup.SetName).AddUint32(unix.NFTA_SET_ID, lookup.SetID).AddUint32(unix.NFTA_SET_FLAGS, flags).
		AddUint32(unix.NFTA_SET_KEY_TYPE, portType).AddUint32(unix.NFTA_SET_KEY_LEN, 2).
		AddNested(unix.NFTA_SET_DESC, netfilter.Attributes{}.AddUint32(unix.NFTA_SET_DESC_SIZE, uint32(len(ports)))))

	var element, value netfilter.Attributes
	for some := range slices.Chunk(ports, elementsPerMessage) {
		var list netfilter.Attributes
		for _, pair := range some {
			value = value[:0].Add(unix.NFTA_DATA_VALUE, wireOrder(pair.Key))
			element = element[:0].AddNested(unix.NFTA_SET_ELEM_KEY, value)
			if lookup.IsDestRegSet {
				element = element.AddNested(unix.NFTA_SET_ELEM_DATA, value[:0].Add(unix.NFTA_DATA_VALUE, wireOrder(pair.Value)))
			}
			list = list.AddNested(unix.NFTA_LIST_ELEM, element)
		}
		t.send(unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, netfilter.Attributes{}.
			AddText(unix.NFTA_SET_ELEM_LIST_SET, lookup.SetName).AddUint32(unix.NFTA_SET_ELEM_LIST_SET_ID, lookup.SetID).
			AddNested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list))
	}
}

// String gives the transaction as a script for nft.
func (t *Transaction) String() string {
	var script strings.Builder
	for _, command := range t.commands {
		script.WriteString(command() + "\n")
	}
	return script.String()
}

// Commit implements hostport.Transaction.
func (t *Transaction) Commit(context.Context) error {
	if len(t.messages) == 0 || t.err != nil {
		return t.err
	}
	err := t.table.Conn.Commit(t.messages)
	if err == nil || !cause.Is(err, cause.Unknown) {
		return err
	}
	err = fmt.Errorf("the kernel refused a change to table %s %s: %w", familyName(t.table.Family), t.table.Name, err)
	switch {
	case errors.Is(err, unix.EMSGSIZE):
		return cause.Wrap(cause.PermissionDenied, err).WithRemedy(tooLargeRemedy)
	case errors.Is(err, unix.ENOENT) && t.adds:
		// It is also what a lost race gives, but that does not happen again.
		return cause.Wrap(cause.KernelUnsupported, err).WithRemedy("load nft_chain_nat, nft_nat, nft_masq, nft_fib_ipv4 and nft_fib_ipv6")
	}
	return cause.Wrap(cause.Unknown, err)
}
