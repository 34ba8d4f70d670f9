package explain

import (
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// chain is a chain in any store.
type chain struct {
	store       hostport.Store
	family      netfilter.Family
	table, name string
}

func (c chain) String() string {
	if c.store == hostport.Nftables {
		return fmt.Sprintf("chain %s of table %s %s (%s)", c.name, nftFamily(c.family), c.table, c.store)
	}
	return fmt.Sprintf("chain %s of table %s (%s)", c.name, c.table, c.longCommand())
}

// named returns another chain of the same table.
func (c chain) named(name string) chain {
	c.name = name
	return c
}

func (c chain) legacyTable() trace.LegacyTable {
	return trace.LegacyTable{Family: c.family, Name: c.table}
}

// with leaves out a policy that does not drop.
func (c chain) with(details []netfilter.Detail) (rules []rule) {
	for _, detail := range details {
		if detail.Number > 0 || detail.Target == netfilter.Drop {
			rules = append(rules, rule{chain: c, Detail: detail})
		}
	}
	return rules
}

func (c chain) dropPolicy() rule {
	policy := rule{chain: c}
	policy.Target = netfilter.Drop
	return policy
}

// nftFamily is nft's name for a family.
func nftFamily(family netfilter.Family) string {
	return map[netfilter.Family]string{
		netfilter.IPv4: "ip", netfilter.IPv6: "ip6", netfilter.Inet: "inet",
		unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev",
	}[family]
}

func (c chain) mode() xtables.Mode {
	if c.store == hostport.Legacy {
		return xtables.Legacy
	}
	return xtables.NFT
}

func (c chain) longCommand() string { return c.family.Command() + "-" + string(c.mode()) }

// rule is a rule, or a chain's policy, as the kernel has it.
type rule struct {
	chain
	netfilter.Detail
	// fewClients is true if it had a match on the source that leaves out the node's neighbours.
	fewClients bool
}

func (r rule) String() string {
	if r.Number == 0 {
		return fmt.Sprint("the policy of ", r.chain)
	}
	return fmt.Sprint("rule ", r.Number, " in ", r.chain)
}

// quote adds a rule to a step's evidence, as its own tool prints it.
func (c *Checker) quote(step Step, r rule) Step {
	step.Rules = append(step.Rules, c.text(r))
	return step
}

// text falls back on a comment with what the kernel tells of the rule.
func (c *Checker) text(r rule) string {
	if r.store != hostport.Nftables && r.Number == 0 {
		return fmt.Sprintf("-P %s %s", r.name, r.Target)
	}
	if _, known := c.listings[r.chain]; !known {
		c.list(r.chain)
	}
	if lines := c.listings[r.chain]; r.Number < len(lines) {
		return lines[r.Number]
	}
	return fmt.Sprintf("# its target is %s; the program that prints such rules does not work here", r.Target)
}

// list reads a chain's policy and then its rules. iptables-save needs no lock, and prints the whole table.
func (c *Checker) list(of chain) {
	c.listings[of] = nil
	if of.store == hostport.Nftables {
		listing, _ := c.node.Nftables().Program.Output(c.ctx,
			"--handle", "list", "chain", nftFamily(of.family), of.table, of.name)
		var lines []string
		for line := range strings.Lines(string(listing)) {
			switch text, _, isRule := strings.Cut(strings.TrimSpace(line), " # handle "); {
			case strings.HasPrefix(text, "type "), strings.HasPrefix(text, "chain "):
				lines = []string{text}
			case isRule && lines != nil:
				lines = append(lines, text)
			}
		}
		c.listings[of] = lines
		return
	}
	result, _ := c.node.Finder.Run(c.ctx, of.mode(), of.family,
		xtables.Invocation{Tool: xtables.Save, Args: []string{"-t", of.table}})
	for line := range strings.SplitSeq(string(result.Stdout), "\n") {
		switch name, _, _ := strings.Cut(strings.TrimPrefix(line, "-A "), " "); {
		case strings.HasPrefix(line, ":"):
			c.listings[of.named(name[1:])] = []string{line}
		case strings.HasPrefix(line, "-A "):
			c.listings[of.named(name)] = append(c.listings[of.named(name)], line)
		}
	}
}

// iptables starts a command for the chain's table, with the name that the node's iptables of that mode has.
func (c *Checker) iptables(of chain) string {
	command := of.longCommand()
	if binary, err := c.node.Finder.Find(c.ctx, of.mode(), of.family); err == nil {
		command = filepath.Base(binary.Path)
	}
	if of.table != "filter" {
		command += " -t " + of.table
	}
	return command
}
