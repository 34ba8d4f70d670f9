package iptables

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The names and comments are stock's: its CHECK, nerdctl and Lima look for them.
const (
	dnatChain    = "CNI-HOSTPORT-DNAT"
	setMarkChain = "CNI-HOSTPORT-SETMARK"
	masqChain    = "CNI-HOSTPORT-MASQ"
	podPrefix    = "CNI-DN-"

	setMarkComment = "CNI portfwd masquerade mark"
	masqComment    = "CNI portfwd requiring masquerade"

	longestComment = 255
)

const (
	natTable = "nat"
	// servicesChain is ours alone, and exists only on a node that binds Services to an interface.
	servicesChain = "CNI-HOSTPORT-SERVICES"
)

// The first rule of a pod's chain says whose the chain is, in full: the jumps'
// comment has no interface, and may be cut short.
const (
	ownerFormat = "portmap-shim net=%s id=%s if=%s"
	// unrecordedSuffix follows if the ADD could not write its record.
	unrecordedSuffix = " unrecorded"
	longestNetwork   = 64
	longestContainer = 112
)

// chainNames returns stock's name for the attachment's chain, and the name to use
// if another interface of the container has that one on the same network.
func chainNames(id hostport.ID) []string {
	return []string{
		utils.MustFormatChainNameWithPrefix(id.Network, id.Container, "DN-"),
		utils.MustFormatChainNameWithPrefix(id.Network, id.Container+"/"+id.Interface, "DN-"),
	}
}

func ownerOf(id hostport.ID) hostport.Owner {
	return hostport.Owner{
		Network:   hostport.RuleIDOf(id.Network, longestNetwork),
		Container: hostport.RuleIDOf(id.Container, longestContainer),
		Interface: hostport.RuleIDOf(id.Interface, longestNetwork),
	}
}

func jumpComment(id hostport.ID) string {
	comment := "dnat " + utils.FormatComment(id.Network, id.Container)
	if len(comment) > longestComment {
		return comment[:longestComment-2] + ".."
	}
	return comment
}

// ownerInJump reads as much as a jump's comment has, and else falls back on the chain's name.
func ownerInJump(comment, chain string) hostport.Owner {
	network, container, _ := strings.Cut(strings.TrimPrefix(comment, "dnat name: "), " id: ")
	var id hostport.ID
	id.Network, _ = strconv.Unquote(network) // a name that was cut short comes out empty
	id.Container, _ = strconv.Unquote(container)
	owner := ownerOf(id)
	if id.Container == "" {
		owner.Hash = strings.TrimPrefix(chain, podPrefix)
	}
	return owner
}

// sharedRule is a rule that all pods need, and the chain that it is in.
type sharedRule struct {
	// command is "-A" or "-I".
	command, chain string
	netfilter.Rule
}

// marksItself reports whether the options need our own rules to mark and masquerade.
func marksItself(options hostport.Options) bool { return options.SNAT && options.MarkChain == "" }

func sharedRules(desired hostport.DesiredRules) []sharedRule {
	// Appended, so that kube-proxy's rules see a packet first.
	toLocal := netfilter.Rule{Match: netfilter.Match{DestType: netfilter.Local}, Target: dnatChain}
	rules := []sharedRule{{"-A", "PREROUTING", toLocal}, {"-A", "OUTPUT", toLocal}}
	if !marksItself(desired.Options) {
		return rules
	}
	setMark := netfilter.Rule{Comment: setMarkComment, Target: netfilter.Mark, SetBits: desired.Mark()}
	toMasq := netfilter.Rule{Comment: masqComment, Target: masqChain}
	return append(rules, sharedRule{"-A", setMarkChain, setMark}, sharedRule{"-I", "POSTROUTING", toMasq})
}

// isMetBy is loose on purpose: an operator may have narrowed a shared rule.
func (s sharedRule) isMetBy(found netfilter.Rule) bool {
	return found.Target == s.Target && found.SetBits == s.SetBits
}

// conditionalRule is a rule, and further matches in iptables' words.
type conditionalRule struct {
	netfilter.Rule
	conditions []string
}

// masqueradeRules leave alone a connection that was not translated, since another program's mark may have our bit.
// One rule with "! --ctstate DNAT" would do, but `nft list ruleset` loses the negation.
func masqueradeRules(mark uint32) []conditionalRule {
	marked := netfilter.Match{MarkBits: mark}
	return []conditionalRule{
		{netfilter.Rule{Match: marked, Target: netfilter.Masquerade}, []string{"-m", "conntrack", "--ctstate", "DNAT"}},
		{netfilter.Rule{Match: marked, Target: netfilter.Return}, nil},
	}
}

// podRules yields the rules of the pod's chain.
func podRules(desired hostport.DesiredRules, emit func(netfilter.Rule)) {
	owner := ownerOf(desired.ID)
	// Only the node itself may reach a mapping at 127.0.0.0/8, and the kernel cannot forward ::1.
	first := netfilter.Rule{
		Match:   netfilter.Match{Dest: hostport.Loopback, SourceType: netfilter.NotLocal},
		Comment: fmt.Sprintf(ownerFormat, owner.Network, owner.Container, owner.Interface),
		Target:  netfilter.Return,
	}
	if desired.Family == xtables.IPv6 {
		first.Match = netfilter.Match{Dest: hostport.Only(netip.IPv6Loopback())}
	}
	if desired.Unrecorded {
		first.Comment += unrecordedSuffix
	}
	emit(first)

	markChain, sources := cmp.Or(desired.Options.MarkChain, setMarkChain), desired.MasqueradedSources()
	for _, batch := range batchesOf(desired.DNATRules) {
		mark := netfilter.Rule{Match: matchOf(batch...), Target: markChain}
		for _, mark.Source = range sources {
			emit(mark)
		}
		for _, f := range batch {
			emit(netfilter.Rule{Match: matchOf(f), Target: netfilter.DNAT, To: f.Target})
		}
	}
}

// maxPortsWithOwnMarks is the most DNAT rules that get mark rules of their own, which
// stock's CHECK looks for with one process each. Beyond it they share them:
// iptables 1.8.9 calls getaddrinfo for each --dport of UDP, and nf_tables takes
// quadratic time to list a chain.
const maxPortsWithOwnMarks = 512

// batchesOf returns the DNAT rules that share their mark rules.
func batchesOf(dnats []hostport.DNATRule) (batches [][]hostport.DNATRule) {
	if len(dnats) <= maxPortsWithOwnMarks {
		return slices.Collect(slices.Chunk(dnats, 1))
	}
	// The zero address, which stands for all, must stay last.
	order := func(a, b hostport.DNATRule) int {
		return cmp.Or(b.HostIP.Compare(a.HostIP), cmp.Compare(a.Protocol, b.Protocol))
	}
	for rest := slices.SortedStableFunc(slices.Values(dnats), order); len(rest) > 0; {
		size := 1
		for size < min(len(rest), netfilter.MaxMultiport) && order(rest[0], rest[size]) == 0 {
			size++
		}
		batches, rest = append(batches, rest[:size]), rest[size:]
	}
	return batches
}

// matchOf takes DNAT rules that have one protocol and one host address.
func matchOf(dnats ...hostport.DNATRule) netfilter.Match {
	first := dnats[0]
	match := netfilter.Match{Dest: hostport.Only(first.HostIP), Protocol: uint8(first.Protocol)}
	if len(dnats) == 1 {
		match.FirstPort, match.LastPort = first.Number, first.Number
		return match
	}
	for i, f := range dnats {
		match.Multiport[i] = f.Number
	}
	return match
}

// jumpRules list the request's ports in its order, whatever their family, which
// is how stock's CHECK expects to find them.
func jumpRules(desired hostport.DesiredRules, chain string) (jumps []netfilter.Rule) {
	comment := jumpComment(desired.ID)
	for _, protocol := range hostport.Protocols {
		var ports []uint16
		for _, m := range desired.Mappings {
			if m.Protocol == protocol {
				ports = append(ports, m.HostPort)
			}
		}
		for some := range slices.Chunk(ports, netfilter.MaxMultiport) {
			jump := netfilter.Rule{Match: netfilter.Match{Protocol: uint8(protocol)}, Comment: comment, Target: chain}
			copy(jump.Multiport[:], some)
			jumps = append(jumps, jump)
		}
	}
	return jumps
}
