package chained

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// firewalld is what the kernel shows of that daemon. While it runs, firewall writes
// no rules but has it add the pod's addresses to a zone, which it forgets at a reload.
type firewalld struct {
	// runs may be true without any rules, in the middle of a reload.
	runs, hasRules bool
	sources        map[netip.Prefix]bool
}

// readFirewalld reads the kernel, because asking the daemon takes a third of a second. It goes by the
// names that firewalld documents, since those of its other chains change with its releases.
func readFirewalld(ctx context.Context, n *node.Node, drafts ...*draft) (f firewalld, err error) {
	f.sources = map[netip.Prefix]bool{}
	native := netfilter.NFT{Conn: n.Conn, Family: netfilter.Inet, Name: "firewalld"}
	names, err := native.Names(ctx)
	f.hasRules = names != nil
	for _, name := range names {
		rules, failure := native.Details(ctx, name)
		err = cmp.Or(err, failure)
		for _, rule := range rules {
			// A zone is a chain, to which its sources jump.
			f.sources[rule.Source] = f.sources[rule.Source] || slices.Contains(names, rule.Target)
		}
	}
	for _, d := range drafts {
		for _, family := range xtables.Families() {
			if filter := d.table(family, "filter"); filter.chain("INPUT_direct") != nil {
				f.hasRules = true
				f.followJumps(filter, "INPUT", map[string]bool{})
			}
		}
	}
	return f, err
}

// findFirewalld also looks for the daemon's process, if the kernel shows nothing of it.
func findFirewalld(ctx context.Context, n *node.Node, drafts ...*draft) (firewalld, error) {
	f, err := readFirewalld(ctx, n, drafts...)
	if f.runs = f.hasRules; !f.runs {
		err = cmp.Or(err, n.Host.Do(func() error { f.runs = hasProcess("firewalld"); return nil }))
	}
	return f, err
}

// followJumps notes the sources that jump from an iptables chain, or from one below it.
func (f firewalld) followJumps(filter *tableDraft, chain string, visited map[string]bool) {
	if visited[chain] {
		return
	}
	visited[chain] = true
	for rule := range filter.chain(chain) {
		if rule.target != "" && filter.chain(rule.target) != nil {
			f.sources[rule.source] = true
			f.followJumps(filter, rule.target, visited)
		}
	}
}

func hasProcess(name string) bool {
	files, _ := filepath.Glob("/proc/[0-9]*/comm")
	return slices.ContainsFunc(files, func(file string) bool {
		text, _ := os.ReadFile(file)
		return string(text) == name+"\n"
	})
}

// manages reports whether firewall's DEL would turn to firewalld.
func (f firewalld) manages(keys Keys) bool {
	return keys.Backend == "firewalld" || keys.Backend != "iptables" && f.runs
}

// lacks returns the addresses that are in no zone.
func (f firewalld) lacks(r Rules) (sources []netip.Prefix) {
	for _, pod := range r.Addresses {
		if source := hostport.Only(pod.Addr()); f.hasRules && !f.sources[source] {
			sources = append(sources, source)
		}
	}
	return sources
}

// changeZone runs the host's firewall-cmd, with the flag for each of the sources.
func changeZone(ctx context.Context, host mountns.Namespace, zone, flag string, sources ...netip.Prefix) error {
	if len(sources) == 0 {
		return nil
	}
	command := proc.Command{
		Path: "/usr/bin/firewall-cmd",
		Args: []string{"--zone=" + cmp.Or(zone, "trusted")},
		Env:  proc.ToolEnvironment(host != mountns.Here()),
	}
	for _, source := range sources {
		command.Args = append(command.Args, flag+"="+source.String())
	}
	return host.Do(func() error {
		result, err := proc.Run(ctx, command)
		if err == nil && result.Status != 0 {
			return cause.New(cause.Unknown, "firewall-cmd failed").
				WithEvidence(cause.Evidence{Path: command.Path, ExitStatus: result.Status, Stderr: string(result.Stderr)})
		}
		return err
	})
}
