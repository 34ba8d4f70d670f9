package explain

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// Chain is a chain in any store.
type Chain struct {
	Store       hostport.Store
	Family      netfilter.Family
	Table, Name string
}

func (c Chain) String() string {
	if c.Store == hostport.Nftables {
		return fmt.Sprintf("chain %s of table %s %s (%s)", c.Name, c.familyName(), c.Table, c.Store)
	}
	return fmt.Sprintf("chain %s of table %s (%s)", c.Name, c.Table, c.longCommand())
}

func (c Chain) familyName() string {
	return map[netfilter.Family]string{
		netfilter.IPv4: "ip", netfilter.IPv6: "ip6", netfilter.Inet: "inet",
		unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev", unix.NFPROTO_ARP: "arp",
	}[c.Family]
}

func (c Chain) mode() xtables.Mode {
	if c.Store == hostport.Legacy {
		return xtables.Legacy
	}
	return xtables.NFT
}

func (c Chain) longCommand() string {
	return c.Family.Command() + "-" + string(c.mode())
}

// nftWords names the chain in an nft command.
func (c Chain) nftWords() string {
	return c.familyName() + " " + shellWord(c.Table) + " " + shellWord(c.Name)
}

// rule is a rule, or a chain's policy, as the kernel has it.
type rule struct {
	Chain
	netfilter.Rule
	// number is its place in the chain, from 1; zero for the policy.
	number int
}

func (r rule) String() string {
	if r.number == 0 {
		return "the policy of " + r.Chain.String()
	}
	return fmt.Sprintf("rule %d in %s", r.number, r.Chain)
}

// brief is for a step's one line.
func (r rule) brief() string {
	if r.number == 0 {
		return "the policy of " + r.Name
	}
	return fmt.Sprintf("rule %d of %s", r.number, r.Name)
}

func (c *Checker) table(ctx context.Context, chain Chain) (netfilter.Table, error) {
	if chain.Store == hostport.Legacy {
		return netfilter.Legacy(ctx, chain.Family, chain.Table)
	}
	return c.nft(chain.Family, chain.Table), nil
}

func (c *Checker) nft(family netfilter.Family, table string) netfilter.NFT {
	return netfilter.NFT{Conn: c.node.Conn, Family: family, Name: table}
}

// rulesOf returns none for a chain that is absent or cannot be read. A rule with a
// verdict map comes once for each verdict.
func rulesOf(ctx context.Context, table netfilter.Table, chain Chain) (rules []rule) {
	if read, _ := table.Chain(ctx, chain.Name); read != nil {
		for i, r := range read.Rules {
			cases := []netfilter.Rule{r}
			if nft, ok := table.(netfilter.NFT); ok {
				if expanded, _ := nft.Expand(ctx, r); expanded != nil {
					cases = expanded
				}
			}
			for _, r := range cases {
				rules = append(rules, rule{chain, r, i + 1})
			}
		}
	}
	return rules
}

// nftChain tells iptables-nft's chains from native ones, by the names that iptables gives its own.
func (c *Checker) nftChain(family netfilter.Family, table, name string) Chain {
	chain := Chain{hostport.Nftables, family, table, name}
	if (family == netfilter.IPv4 || family == netfilter.IPv6) && slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, table) {
		for _, builtIn := range []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"} {
			if has, _ := c.nft(family, table).Has(builtIn); has {
				chain.Store = hostport.IptablesNFT
			}
		}
	}
	return chain
}

// text returns a rule as its own tool prints it. Where that tool is missing or
// broken, the text is a comment with what the kernel tells of the rule.
func (c *Checker) text(ctx context.Context, r rule) string {
	if r.Store != hostport.Nftables {
		if r.number == 0 {
			return fmt.Sprintf("-P %s %s", r.Name, r.Target)
		}
		if text, ok := c.iptablesText(ctx, r); ok {
			return text
		}
	}
	if r.Store != hostport.Legacy {
		if text, ok := c.nftText(ctx, r); ok {
			return text
		}
	}
	return fmt.Sprintf("# its target is %s; the program that prints such rules does not work here", r.Target)
}

// iptablesText runs iptables-save, which needs no lock.
func (c *Checker) iptablesText(ctx context.Context, r rule) (text string, ok bool) {
	result, _ := c.node.Finder.Run(ctx, r.mode(), r.Family, xtables.Invocation{Tool: xtables.Save, Args: []string{"-t", r.Table}})
	number := 0
	for line := range strings.Lines(string(result.Stdout)) {
		if line = strings.TrimSpace(line); strings.HasPrefix(line+" ", "-A "+r.Name+" ") {
			if number++; number == r.number {
				return line, true
			}
		}
	}
	return "", false
}

func (c *Checker) nftText(ctx context.Context, r rule) (text string, ok bool) {
	listing, _ := c.node.Nftables().Program.Output(ctx, "--handle", "list", "chain", r.familyName(), r.Table, r.Name)
	for line := range strings.Lines(string(listing)) {
		line = strings.TrimSpace(line)
		text, isRule := strings.CutSuffix(line, fmt.Sprint(" # handle ", r.Handle))
		if r.number == 0 && strings.HasPrefix(line, "type ") || r.number > 0 && isRule && !strings.HasSuffix(text, "{") {
			return text, true
		}
	}
	return "", false
}

// iptables starts a command for the chain's table, with the name that the node's iptables of that mode has.
func (c *Checker) iptables(ctx context.Context, chain Chain) string {
	command := chain.longCommand()
	if binary, err := c.node.Finder.Find(ctx, chain.mode(), chain.Family); err == nil {
		command = filepath.Base(binary.Path)
	}
	if chain.Table != "filter" {
		command += " -t " + chain.Table
	}
	return command
}

// baseChain is an nf_tables chain that has a hook.
type baseChain struct {
	Chain
	hook       uint64
	nat, drops bool
}

// baseChains lists those that see the packets of a family.
func (c *Checker) baseChains(family xtables.Family) (chains []baseChain) {
	for _, f := range []netfilter.Family{family, netfilter.Inet} {
		var found []baseChain
		dormant := map[string]bool{}
		// A kernel without nf_tables has none, and a store that cannot be read is reported elsewhere.
		_ = c.node.Conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETTABLE, f), func(table netfilter.Attributes, _ bool) bool {
			dormant[table.Get(unix.NFTA_TABLE_NAME).Text()] = table.Get(unix.NFTA_TABLE_FLAGS).Number()&unix.NFT_TABLE_F_DORMANT != 0
			return true
		})
		_ = c.node.Conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETCHAIN, f), func(chain netfilter.Attributes, _ bool) bool {
			table := chain.Get(unix.NFTA_CHAIN_TABLE).Text()
			if hook := chain.Get(unix.NFTA_CHAIN_HOOK); hook != nil && !dormant[table] {
				found = append(found, baseChain{
					Chain: Chain{Table: table, Name: chain.Get(unix.NFTA_CHAIN_NAME).Text()},
					hook:  hook.Get(unix.NFTA_HOOK_HOOKNUM).Number(),
					nat:   chain.Get(unix.NFTA_CHAIN_TYPE).Text() == "nat",
					drops: chain.Get(unix.NFTA_CHAIN_POLICY).Number() == uint64(trace.Drop),
				})
			}
			return true
		})
		for _, chain := range found {
			chain.Chain = c.nftChain(f, chain.Table, chain.Name)
			chains = append(chains, chain)
		}
	}
	return chains
}
