package chained

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The chains of firewall.
const (
	forwardChain   = "CNI-FORWARD"
	isolationChain = "CNI-ISOLATION-STAGE-1"
	isolatedChain  = "CNI-ISOLATION-STAGE-2"
)

// ruleKey is as much of a rule as tells it from the others in its chain.
type ruleKey struct {
	target, in, out string
	source, dest    netip.Prefix
}

func keyOf(r netfilter.Rule) ruleKey {
	switch r.Target {
	case netfilter.Masquerade: // it has a negated match, which is not decoded
		return ruleKey{target: r.Target}
	case isolatedChain:
		return ruleKey{target: r.Target, in: r.In}
	}
	return ruleKey{r.Target, r.In, r.Out, r.Source, r.Dest}
}

// spec is a rule as the plugin spells it.
type spec struct {
	chain, target, in, out string
	source, dest           netip.Prefix
	// first is true if it is inserted, and not appended.
	first   bool
	comment string
	// matches are those that the key does not have.
	matches []string
}

func (s spec) key() ruleKey { return ruleKey{s.target, s.in, s.out, s.source, s.dest} }

func (s spec) words() (words []string) {
	for _, match := range [][2]string{{"-s", s.source.String()}, {"-d", s.dest.String()}, {"-i", s.in}, {"-o", s.out}} {
		if match[1] != "" && match[1] != (netip.Prefix{}).String() {
			words = append(words, match[:]...)
		}
	}
	words = append(words, s.matches...)
	if s.comment != "" {
		words = append(words, "-m", "comment", "--comment", s.comment)
	}
	return append(words, "-j", s.target)
}

// specs returns the chains and rules for one of the pod's addresses.
func (r Rules) specs(pod netip.Prefix) (chains []string, specs []spec) {
	if r.Plugin == Firewall {
		if chains, specs = r.isolation(); r.isolationOnly {
			return chains, specs
		}
		adminChain := cmp.Or(r.Keys.AdminChain, "CNI-ADMIN")
		return append(chains, forwardChain, adminChain), slices.Concat([]spec{
			{chain: "FORWARD", target: forwardChain, first: true, comment: "CNI firewall plugin rules"},
			{chain: forwardChain, target: adminChain, first: true, comment: "CNI firewall plugin admin overrides"},
		}, specs, accepts(pod.Addr()))
	}
	chain := utils.FormatChainName(r.ID.Network, r.ID.Container)
	comment := utils.FormatComment(r.ID.Network, r.ID.Container)
	multicast := "224.0.0.0/4"
	if pod.Addr().Is6() {
		multicast = "ff00::/8"
	}
	return []string{chain}, []spec{
		{chain: chain, target: netfilter.Accept, dest: pod.Masked(), first: true, comment: comment},
		{chain: chain, target: netfilter.Masquerade, comment: comment, matches: []string{"!", "-d", multicast}},
		{chain: "POSTROUTING", target: chain, source: hostport.Only(pod.Addr()), comment: comment},
	}
}

func accepts(pod netip.Addr) []spec {
	address := hostport.Only(pod)
	replies := []string{"-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED"}
	return []spec{
		{chain: forwardChain, target: netfilter.Accept, dest: address, matches: replies},
		{chain: forwardChain, target: netfilter.Accept, source: address},
	}
}

// isolation is what "ingressPolicy" asks for. Without it the other rules would open the bridge to every other.
func (r Rules) isolation() (chains []string, specs []spec) {
	// To iptables, a name that ends in a plus stands for many interfaces.
	if !r.Keys.isolates() || r.Bridge == "" || strings.HasSuffix(r.Bridge, "+") {
		return nil, nil
	}
	const comment = "CNI firewall plugin rules (ingressPolicy: %s)"
	own, shared := fmt.Sprintf(comment, r.Keys.IngressPolicy), fmt.Sprintf(comment, "same-bridge|isolated")
	specs = []spec{
		{chain: "FORWARD", target: isolationChain, first: true, comment: shared},
		{
			chain: isolationChain, target: isolatedChain, in: r.Bridge, first: true, comment: own,
			matches: []string{"!", "-o", r.Bridge},
		},
		{chain: isolationChain, target: netfilter.Return, comment: shared},
		{chain: isolatedChain, target: netfilter.Drop, out: r.Bridge, first: true, comment: shared},
		{chain: isolatedChain, target: netfilter.Return, comment: shared},
	}
	if r.Keys.IngressPolicy == "isolated" {
		specs = append(specs, spec{
			chain: isolationChain, target: netfilter.Drop, in: r.Bridge, out: r.Bridge, first: true, comment: own,
		})
	}
	return []string{isolationChain, isolatedChain}, specs
}
