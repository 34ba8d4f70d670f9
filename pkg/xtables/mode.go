package xtables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// Decision is the node's mode, and the reason for thinking so.
type Decision struct {
	Mode   Mode   `json:"mode"`
	Reason string `json:"reason"`
}

// indicator is a sign that a mode is in use. With no chains, any rule is the sign.
type indicator struct {
	what   string
	tables []string
	chains []string
}

// indicators come strongest first.
var indicators = []indicator{
	{"kubelet's hint chain", []string{"mangle"}, []string{"KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"}},
	{"CNI-HOSTPORT-DNAT", []string{"nat"}, []string{"CNI-HOSTPORT-DNAT"}},
	anyRule,
}

var anyRule = indicator{"rules", []string{"nat", "filter", "mangle", "raw", "security"}, nil}

// lookup is the result of looking for an indicator on one side.
type lookup struct {
	found bool
	err   error
}

// Mode tells which mode the node uses: the first that alone holds kubelet's hint
// chain, or else CNI-HOSTPORT-DNAT, or else any rule; failing that, the mode of
// the first iptables that works on this kernel. It changes nothing, and runs a
// program only in that last case.
func (f *Finder) Mode(ctx context.Context) Decision {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	conn := f.Conn
	if conn == nil {
		conn = new(netfilter.Conn)
		defer conn.Close()
	}
	undecided := "no rules decide it"
	for _, c := range indicators {
		legacy, nft := f.lookFor(ctx, c, conn, Legacy), f.lookFor(ctx, c, conn, NFT)
		if decision, ok := decideBy(c.what, legacy, nft); ok {
			return decision
		}
		if err := cmp.Or(legacy.err, nft.err); err != nil {
			undecided = fmt.Sprintf("some rules are unreadable (%s)", cause.Of(err).Summary)
		}
	}
	// iptables-nft prints its version even where it can do nothing else.
	if cause.Is(netfilter.CheckNftables(conn), cause.KernelUnsupported) {
		return Decision{Legacy, "the kernel has no nf_tables"}
	}
	for _, plain := range []bool{true, false} {
		for candidate := range f.candidates(IPv4, NFT, Legacy) {
			isPlain := !strings.Contains(candidate.name(Plain), "-")
			if isPlain == plain && f.probe(ctx, candidate) == nil {
				return Decision{candidate.Mode, fmt.Sprintf("%s, and %s is in that mode", undecided, candidate.Binary)}
			}
		}
	}
	return Decision{NFT, undecided + ", and no iptables works"}
}

// decideBy decides if exactly one side has the indicator.
func decideBy(what string, legacy, nft lookup) (Decision, bool) {
	mode, other := NFT, legacy
	if legacy.found {
		mode, other = Legacy, nft
	}
	switch {
	case legacy.found == nft.found:
		return Decision{}, false
	case other.err != nil:
		return Decision{mode, fmt.Sprintf("%s holds %s, and the other mode is unreadable: %v", mode, what, other.err)}, true
	default:
		return Decision{mode, fmt.Sprintf("only %s holds %s", mode, what)}, true
	}
}

// HasRules reports whether the kernel holds any iptables rule in a mode.
func HasRules(ctx context.Context, mode Mode) (bool, error) {
	var conn netfilter.Conn
	defer conn.Close()
	seen := anyRule.look(ctx, &conn, mode)
	return seen.found, seen.err
}

// lookFor waits for a free descriptor, lest the lack of one choose the mode.
func (f *Finder) lookFor(ctx context.Context, c indicator, conn *netfilter.Conn, mode Mode) (seen lookup) {
	for range retry.Attempts(ctx) {
		if seen = c.look(ctx, conn, mode); !errors.Is(seen.err, unix.EMFILE) && !errors.Is(seen.err, unix.ENFILE) {
			break
		}
		f.shortage = cause.Of(seen.err)
	}
	return seen
}

func (c indicator) look(ctx context.Context, conn *netfilter.Conn, mode Mode) (seen lookup) {
	for _, family := range Families() {
		names := c.tables
		if mode != NFT { // asking for a legacy table creates it, so only those that are known to exist are read
			loaded, err := netfilter.LegacyTables(family)
			names = slices.DeleteFunc(loaded, func(name string) bool { return !slices.Contains(c.tables, name) })
			seen.err = cmp.Or(seen.err, err)
		}
		for _, name := range names {
			var table netfilter.Table = netfilter.NFT{Conn: conn, Family: family, Name: name}
			var err error
			if mode != NFT {
				table, err = netfilter.Legacy(ctx, family, name)
			}
			if err == nil {
				seen.found, err = c.isIn(table)
			}
			if seen.found {
				return lookup{found: true}
			}
			seen.err = cmp.Or(seen.err, err)
		}
	}
	return seen
}

func (c indicator) isIn(table netfilter.Table) (bool, error) {
	if c.chains == nil {
		return table.HasRules()
	}
	var failures error
	for _, chain := range c.chains {
		found, err := table.Has(chain)
		if found {
			return true, nil
		}
		failures = errors.Join(failures, err)
	}
	return false, failures
}
