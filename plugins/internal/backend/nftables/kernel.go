package nftables

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// scratchTable is named only in batches that are never committed. In a real
// table, even those would shift the rules under others' dumps.
const scratchTable = "portmap_shim_check"

const (
	natModule   = "nft_nat"
	masqModule  = "nft_masq"
	labelModule = "nft_ct"
	// fibModule is followed by the family.
	fibModule = "nft_fib_ipv"
)

// natChains stands for the module that a nat chain needs, whatever its rules.
var natChains = clause{module: "nft_chain_nat"}

// KernelSupport returns an error if the kernel has no nf_tables for this process.
func (b Backend) KernelSupport() error { return netfilter.CheckNftables(b.Conn) }

// Validate returns an error if the kernel would refuse the rules of an ADD with
// the options, their conditions aside. It may load modules, and changes no table.
func (b Backend) Validate(ctx context.Context, family xtables.Family, options hostport.Options) error {
	if err := b.KernelSupport(); err != nil {
		return err
	}
	options.ConditionsV4, options.ConditionsV6 = nil, nil
	address := "192.0.2.2/24"
	if family == xtables.IPv6 {
		address = "2001:db8::2/64"
	}
	sample := hostport.Attachment{
		Options:   options,
		Addresses: []netip.Prefix{netip.MustParsePrefix(address)},
		Mappings:  hostport.Mappings{{Protocol: hostport.TCP, HostPort: 1, ContainerPort: 1}},
	}
	empty := b.newRuleset(ctx, b.table(family, scratchTable))
	t := NewTransaction(empty.table)
	if err := empty.addPods(t, []hostport.Insertion{{DesiredRules: sample.Desired()[0]}}); err != nil {
		return err
	}
	err := b.Conn.Validate(t.messages)
	if !cause.Is(err, cause.Unknown) {
		return err
	}
	return cmp.Or(t.missingModule(), t.refusal(err))
}

// ValidateNATChain returns an error if the kernel cannot make a nat chain, which iptables-nft needs too.
func (b Backend) ValidateNATChain(family xtables.Family) error {
	if err := b.KernelSupport(); err != nil {
		return err
	}
	t := NewTransaction(b.table(family, tableName))
	t.need(natChains)
	return t.missingModule()
}

func (t *Transaction) need(f clause) {
	if !slices.ContainsFunc(t.features, func(known clause) bool { return known.module == f.module }) {
		t.features = append(t.features, f)
	}
}

// missingModule names the first module that the transaction needs and the kernel
// lacks. The kernel's answer to the whole batch is the same for each, and for a lost race.
func (t *Transaction) missingModule() error {
	if len(t.features) == 0 || !t.lacks(t.features...) {
		return nil
	}
	for _, f := range slices.Concat([]clause{natChains}, t.features) {
		if !t.lacks(f) {
			continue
		}
		switch f.module {
		case labelModule:
			return netfilter.MissingModule(f.module, "conntrack labels (CONFIG_NF_CONNTRACK_LABELS)")
		case fibModule:
			f.module += strings.TrimPrefix(t.table.Family.String(), "IPv")
		}
		return netfilter.MissingModule(f.module, "NAT in nftables")
	}
	return nil
}

func (t *Transaction) lacks(features ...clause) bool {
	probe := NewTransaction(netfilter.NFT{Conn: t.table.Conn, Family: t.table.Family, Name: scratchTable})
	probe.addTable()
	for _, f := range features {
		c := destNAT(f.module)
		if f.module == masqModule {
			c = sourceNAT(f.module)
		}
		probe.addChain(c)
		probe.appendRule(c.name, ruleOf(f))
	}
	return netfilter.Refused(t.table.Conn.Validate(probe.messages), unix.ENOENT, unix.EOPNOTSUPP, unix.EAFNOSUPPORT)
}
