package iptables

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// listedTable is a table as the iptables program lists it. Its rules have no handles.
type listedTable struct {
	chains   map[string][]netfilter.Rule
	policies map[string]string
	jumps    map[string]int
}

// listTable is the second reader, for when the kernel's table cannot be read or decoded.
func (b Backend) listTable(ctx context.Context, family xtables.Family, name string) (netfilter.Table, error) {
	// go-iptables would take a process for each chain.
	listing, err := b.Finder.Run(ctx, b.Mode, family, xtables.Invocation{Args: []string{"-t", name, "-S"}})
	t := listedTable{map[string][]netfilter.Rule{}, map[string]string{}, map[string]int{}}
	for _, words := range parseListing(string(listing.Stdout)) {
		switch {
		case len(words) > 2 && words[0] == "-P":
			t.chains[words[1]], t.policies[words[1]] = nil, words[2]
		case len(words) > 1 && words[0] == "-N":
			t.chains[words[1]] = nil
		case len(words) > 1 && words[0] == "-A":
			rule := parseRule(words[2:])
			t.chains[words[1]] = append(t.chains[words[1]], rule)
			t.jumps[rule.Target]++
		}
	}
	return t, err
}

func parseRule(words []string) (r netfilter.Rule) {
	for negated := false; len(words) > 0; words = words[1:] {
		if words[0] == "!" {
			negated = true
		} else if strings.HasPrefix(words[0], "-") {
			var value string
			if len(words) > 1 {
				value = words[1]
			}
			// The options of a target are not matches.
			understood := parseOption(&r, words[0], value, negated) || r.Target != ""
			if words[0] == "--comment" && len(words) > 1 {
				words = words[1:] // its text may look like an option
			}
			r.More, negated = r.More || !understood, false
		}
	}
	return r
}

// parseOption reports whether the rule's fields say all that the option does.
func parseOption(r *netfilter.Rule, option, value string, negated bool) bool {
	var err error
	var mask uint32
	locality, hasPorts := netfilter.Local, r.HasPorts()
	if negated {
		option, locality = "! "+option, netfilter.NotLocal
	}
	switch option {
	case "-m":
		return slices.Contains([]string{"tcp", "udp", "sctp", "multiport", "comment", "addrtype", "mark", "conntrack"}, value)
	case "-s":
		r.Source, err = netip.ParsePrefix(value)
	case "-d":
		r.Dest, err = netip.ParsePrefix(value)
	case "-i":
		r.In = value
	case "-o":
		r.Out = value
	case "-p":
		for _, protocol := range hostport.Protocols {
			if protocol.String() == value {
				r.Protocol = uint8(protocol)
				return true
			}
		}
		return false
	case "--dport":
		if !hasPorts {
			_, _ = fmt.Sscanf(value+":"+value, "%d:%d", &r.FirstPort, &r.LastPort)
		}
		return !hasPorts
	case "--dports":
		if hasPorts || strings.Contains(value, ":") {
			return false
		}
		for i, text := range strings.SplitN(value, ",", netfilter.MaxMultiport) {
			port, _ := strconv.ParseUint(text, 10, 16)
			r.Multiport[i] = uint16(port)
		}
	case "--comment":
		if r.Comment != "" {
			return false
		}
		r.Comment = value
		return !hasPorts
	case "--src-type", "! --src-type", "--dst-type", "! --dst-type":
		if value != "LOCAL" {
			return false
		}
		if strings.Contains(option, "src") {
			r.SourceType = locality
		} else {
			r.DestType = locality
		}
	case "--mark":
		var bits uint32
		if _, err := fmt.Sscanf(value, "%v/%v", &bits, &mask); err != nil || bits != mask {
			return false
		}
		r.MarkBits = bits
	case "--ctstate":
		byBit := []string{"INVALID", "ESTABLISHED", "RELATED", "NEW", "", "", "SNAT", "DNAT", "UNTRACKED"}
		for state := range strings.SplitSeq(value, ",") {
			r.States |= 1 << max(0, slices.Index(byBit, state))
		}
	case "-j", "-g":
		r.Target, r.More = value, r.More || option == "-g"
	case "--to-destination":
		r.To, err = netip.ParseAddrPort(value)
	case "--set-xmark":
		_, err = fmt.Sscanf(value, "%v/%v", &r.SetBits, &mask)
	default:
		return false
	}
	return err == nil
}

func (t listedTable) Has(chain string) (bool, error) {
	_, ok := t.chains[chain]
	return ok, nil
}

func (t listedTable) Chain(_ context.Context, name string) (*netfilter.Chain, error) {
	rules, ok := t.chains[name]
	if !ok {
		return nil, nil
	}
	return &netfilter.Chain{Rules: slices.Clone(rules), References: t.jumps[name]}, nil
}

func (t listedTable) Names(context.Context) ([]string, error) {
	return slices.Sorted(maps.Keys(t.chains)), nil
}

func (t listedTable) HasRules() (bool, error) { return len(t.jumps) > 0, nil }

func (t listedTable) DropsByDefault(chain string) (bool, error) {
	return t.policies[chain] == netfilter.Drop, nil
}
