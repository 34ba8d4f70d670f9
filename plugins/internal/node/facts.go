package node

import (
	"context"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Facts are all that the choice of a back end rests on.
type Facts struct {
	// Demand is the engine that the network's keys ask for, if they do.
	Demand hostport.Engine
	// Mappings counts the pod's in the family that has most.
	Mappings int
	// Mode, Binary and Iptables are not looked at when nftables is demanded.
	Mode xtables.Decision
	// Binary is that of the first family.
	Binary xtables.Binary
	// Iptables and Nftables say why each cannot be used; nil if it can.
	Iptables, Nftables error
}

// FactsOf returns the facts that follow from the attachment alone.
func FactsOf(a hostport.Attachment) Facts {
	facts := Facts{Demand: a.Options.Engine}
	for _, family := range a.Families() {
		count := 0
		for _, mapping := range a.Mappings {
			if mapping.In(family) {
				count++
			}
		}
		facts.Mappings = max(facts.Mappings, count)
	}
	return facts
}

// Probe gathers the facts for an attachment's rules. It changes nothing.
func (n *Node) Probe(ctx context.Context, a hostport.Attachment) Facts {
	return n.probe(ctx, FactsOf(a), a.Families()...)
}

func (n *Node) probe(ctx context.Context, facts Facts, families ...xtables.Family) Facts {
	facts.Nftables = n.Nftables().KernelSupport()
	if facts.Demand == hostport.EngineNftables {
		facts.Nftables = n.suggestLegacy(ctx, facts.Nftables, families)
		return facts
	}
	facts.Mode = n.Mode(ctx)
	switch {
	case cause.Is(facts.Nftables, cause.PermissionDenied):
		facts.Iptables = facts.Nftables
	case facts.Mode.Mode == xtables.Legacy && !proc.HasCapability(unix.CAP_NET_RAW):
		facts.Iptables = cause.New(cause.PermissionDenied, "iptables-legacy needs CAP_NET_RAW")
	case facts.Mode.Mode == xtables.NFT && cause.Is(facts.Nftables, cause.KernelUnsupported):
		facts.Nftables = n.suggestLegacy(ctx, facts.Nftables, families)
		facts.Iptables = facts.Nftables
	default:
		facts.Binary, facts.Iptables = n.probeIptables(ctx, facts.Mode.Mode, families)
	}
	return facts
}

// suggestLegacy adds to the remedy for a kernel that cannot serve nftables, if iptables-legacy works.
func (n *Node) suggestLegacy(ctx context.Context, failure error, families []xtables.Family) error {
	if !cause.Is(failure, cause.KernelUnsupported) {
		return failure
	}
	if _, err := n.probeIptables(ctx, xtables.Legacy, families); err != nil {
		return failure
	}
	suggestion := *cause.Of(failure)
	suggestion.Remedy += `, or set "backend" to "iptables" and "iptablesMode" to "legacy", which works on this node`
	return &suggestion
}

func (n *Node) probeIptables(ctx context.Context, mode xtables.Mode, families []xtables.Family) (first xtables.Binary, err error) {
	for i, family := range families {
		binary, err := n.Finder.Find(ctx, mode, family)
		if err == nil {
			err = n.Iptables(mode).KernelSupport(family)
		}
		if err != nil {
			return xtables.Binary{}, err
		}
		if i == 0 {
			first = binary
		}
	}
	return first, nil
}

// Ready returns the choice that an ADD of the network would make, or an error if
// none could succeed. A busy lock is no reason for one.
func (n *Node) Ready(ctx context.Context, options hostport.Options) (Choice, error) {
	choice, err := n.readyIn(ctx, options, xtables.IPv4, options.ConditionsV4)
	if err != nil && len(options.ConditionsV4) == 0 && (!cause.Is(err, cause.KernelUnsupported) || !hasIPv4()) {
		// The pods may have IPv6 alone.
		if other, otherErr := n.readyIn(ctx, options, xtables.IPv6, options.ConditionsV6); otherErr == nil {
			return other, nil
		}
	}
	return choice, err
}

// readyIn goes through an ADD's choices, and has the kernel judge the rules in place of writing them.
func (n *Node) readyIn(ctx context.Context, options hostport.Options, family xtables.Family, conditions []string) (Choice, error) {
	facts := n.probe(ctx, Facts{Demand: options.Engine}, family)
	if facts.Demand != hostport.EngineNftables && facts.Iptables == nil {
		facts.Iptables = n.Iptables(facts.Mode.Mode).Validate(ctx, family, options)
	}
	choice, err := Choose(facts)
	if err != nil || choice.Store != hostport.Nftables {
		return choice, err
	}
	if facts.Nftables = n.Nftables().Validate(ctx, family, options); facts.Nftables == nil && len(conditions) > 0 {
		facts.Nftables = n.Nftables().Program.Works(ctx)
	}
	return Choose(facts)
}

func hasIPv4() bool {
	addresses, _ := netlink.AddrList(nil, netlink.FAMILY_V4) // without the list, IPv6 is tried too
	return slices.ContainsFunc(addresses, func(address netlink.Addr) bool { return address.IP.IsGlobalUnicast() })
}

// MarkChain returns an error if an ADD would not find the network's
// externalSetMarkChain. It is no part of Ready, since its owner may yet make it.
func (n *Node) MarkChain(ctx context.Context, options hostport.Options) error {
	if options.MarkChain == "" {
		return nil
	}
	return n.Iptables(n.Mode(ctx).Mode).CheckMarkChain(ctx, xtables.IPv4, options)
}
