package nftables

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The table and its chains are stock's. Its DEL removes the rules that have the
// container's ID as their comment, so every rule of an attachment has that.
const (
	tableName = "cni_hostport"

	portsChain  = "hostports"
	hostIPChain = "hostip_hostports"
	allChain    = "hostports_all"
	masqChain   = "masquerading"

	longestComment = 128
)

const (
	// maxOwnRules is the most mappings that get a rule each, as stock's CHECK expects. More share a map.
	maxOwnRules = 8
	// portsPerSet bounds a set of ports, because the kernel fills those in quadratic time. Maps are not bounded.
	portsPerSet = 512
)

// chain is a chain's declaration. A base chain has a kind.
type chain struct {
	name, kind, hookName string
	hook                 uint32
	priority             int32
}

func destNAT(name string) chain {
	return chain{name, "nat", "prerouting", unix.NF_INET_PRE_ROUTING, -100}
}
func sourceNAT(name string) chain {
	return chain{name, "nat", "postrouting", unix.NF_INET_POST_ROUTING, 100}
}

// sharedChain is a chain that all pods need, with the chains that it jumps to.
type sharedChain struct {
	chain
	jumps []string
	// absent is true if a ruleset was found to lack it.
	absent bool
}

// sharedChains come in an order in which each one's targets exist.
var sharedChains = []sharedChain{
	{chain: chain{name: portsChain}},
	{chain: chain{name: hostIPChain}},
	{chain: chain{name: allChain}, jumps: []string{hostIPChain, portsChain}},
	{chain: destNAT("prerouting"), jumps: []string{allChain}},
	{chain: chain{"output", "nat", "output", unix.NF_INET_LOCAL_OUT, -100}, jumps: []string{allChain}},
	{chain: sourceNAT(masqChain)},
}

// tag turns a name into the number that stands for it in a rule. The comment is
// taken, and `nft list` keeps nothing else that is not a match.
func tag(name string) uint32 {
	number, _ := strconv.ParseUint(string(hostport.Digest(name, 4))[1:], 16, 32)
	return uint32(number)
}

// unrecordedTag leads the tags of an ADD that could not write its record. The owner's are always the last two.
const unrecordedTag = netfilter.TagBit | 1

func commentOf(id hostport.ID) string { return string(hostport.RuleIDOf(id.Container, longestComment)) }

// ownerTags returns the tags of the network and the interface. Stock's rules have none.
func ownerTags(rule *netfilter.Rule) (tags [2]uint32, ok bool) {
	if rule.Native == nil || len(rule.Native.Tags) < 2 {
		return tags, false
	}
	return [2]uint32(rule.Native.Tags[len(rule.Native.Tags)-2:]), true
}

// destination is what the mappings of a group have in common.
type destination struct {
	protocol hostport.Protocol
	hostIP   netip.Addr
	// port is zero if the group may have many.
	port uint16
}

// group is the mappings that one nftables rule carries out.
type group struct {
	destination
	// ports are in ascending order.
	ports []netfilter.PortPair
}

func groupsOf(dnats []hostport.DNATRule) (groups []*group) {
	found := map[destination]*group{}
	for _, f := range dnats {
		key := destination{f.Protocol, f.HostIP, f.Number}
		if len(dnats) > maxOwnRules {
			key.port = 0
		}
		g := found[key]
		if g == nil {
			g = &group{destination: key}
			found[key], groups = g, append(groups, g)
		}
		g.ports = append(g.ports, netfilter.PortPair{Key: f.Number, Value: f.Target.Port()})
	}
	for _, g := range groups {
		// Of two mappings of one port the first counts, as in iptables.
		slices.SortStableFunc(g.ports, func(a, b netfilter.PortPair) int { return cmp.Compare(a.Key, b.Key) })
		g.ports = slices.CompactFunc(g.ports, func(a, b netfilter.PortPair) bool { return a.Key == b.Key })
	}
	return groups
}

func isContiguous(ports []netfilter.PortPair) bool {
	return int(ports[len(ports)-1].Key-ports[0].Key) == len(ports)-1
}

// podRules returns the attachment's rules for hostports, and for masquerading.
// It must have DNAT rules. The scope is a match that the shared chains leave to the pod's rules.
func podRules(desired hostport.DesiredRules, scope clause) (ports, masquerading []rule) {
	comment := commentOf(desired.ID)
	tags := []clause{tagMatch(tag(desired.ID.Network)), tagMatch(tag(desired.ID.Interface))}
	if desired.Unrecorded {
		tags = slices.Insert(tags, 0, tagMatch(unrecordedTag))
	}
	conditions, _ := desired.Conditions()

	// The ports come first, since they turn most packets away. The tags end the conditions.
	match := func(g *group, some []netfilter.PortPair, more ...clause) rule {
		inRange := portRange(g.protocol, some[0].Key, some[len(some)-1].Key)
		clauses := append([]clause{inRange, verbatim(conditions)}, tags...)
		switch {
		case desired.Family == xtables.IPv6 && (!g.hostIP.IsValid() || g.hostIP.IsLoopback()):
			clauses = append(clauses, destOutside(hostport.Only(netip.IPv6Loopback()))) // the kernel cannot forward it
		case g.hostIP.IsLoopback():
			clauses = append(clauses, sourceIsLocal)
		}
		clauses = append(clauses, scope, destIn(hostport.Only(g.hostIP)))
		return rule{append(clauses, more...), comment}
	}

	sources := desired.MasqueradedSources()
	for _, g := range groupsOf(desired.DNATRules) {
		// Every call lists all pods' rules, so the label shares the DNAT's rule if that takes the whole range.
		var label clause
		if sources != nil && isContiguous(g.ports) {
			label = setLabel
		} else if sources != nil {
			for some := range slices.Chunk(g.ports, portsPerSet) {
				ports = append(ports, match(g, some, portIn(g.protocol, some), setLabel))
			}
		}
		ports = append(ports, match(g, g.ports, label, dnat(g.protocol, desired.Address.Addr(), g.ports)))
	}
	// By the label, and not by "ct status dnat", which is true of traffic to Services too.
	// Stock's CHECK counts one rule for each source.
	for _, source := range sources {
		toPod := destIn(hostport.Only(desired.Address.Addr()))
		clauses := slices.Concat(tags, []clause{sourceIn(source), toPod, hasLabel, masquerade})
		masquerading = append(masquerading, rule{clauses, comment})
	}
	return ports, masquerading
}
