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

// readFirewalld reads the kernel, because asking the daemon takes a third of a second.
func readFirewalld(ctx context.Context, n *node.Node, drafts ...*draft) (f firewalld, err error) {
	f.sources = map[netip.Prefix]bool{}
	native := netfilter.NFT{Conn: n.Conn, Family: netfilter.Inet, Name: "firewalld"}
	for _, name := range []string{"INPUT_ZONES", "INPUT_ZONES_SOURCE", "INPUT_POLICIES"} { // each release has some of them
		chain, failure := native.Chain(ctx, "filter_"+name)
		if err = cmp.Or(err, failure); chain != nil {
			f.hasRules = true
			for _, rule := range chain.Rules {
				f.sources[rule.Source] = true
			}
		}
		for _, d := range drafts {
			for _, family := range xtables.Families() {
				t, exists := d.read(ctx, tableKey{family, "filter"}, name)
				f.hasRules = f.hasRules || exists
				for key := range t.positions {
					f.sources[key.source] = f.sources[key.source] || key.chain == name
				}
			}
		}
	}
	if f.runs = f.hasRules; !f.runs {
		err = cmp.Or(err, n.Host.Do(func() error { f.runs = hasProcess("firewalld"); return nil }))
	}
	return f, err
}

func hasProcess(name string) bool {
	files, _ := filepath.Glob("/proc/[0-9]*/comm")
	return slices.ContainsFunc(files, func(file string) bool {
		text, _ := os.ReadFile(file)
		return string(text) == name+"\n"
	})
}

// manages reports whether firewall's DEL would turn to firewalld.
func (f firewalld) manages(r Rules) bool {
	return r.Plugin == firewall && (r.backend == "firewalld" || r.backend != "iptables" && f.runs)
}

// lacks returns the addresses that are in no zone.
func (f firewalld) lacks(r Rules) (sources []netip.Prefix) {
	for _, pod := range r.addresses {
		if source := hostport.Only(pod.Addr()); f.hasRules && !f.sources[source] {
			sources = append(sources, source)
		}
	}
	return sources
}

// changeZone runs the host's firewall-cmd, with the flag for each of the sources.
func changeZone(ctx context.Context, host mountns.Namespace, zone, flag string, sources []netip.Prefix) error {
	if len(sources) == 0 {
		return nil
	}
	command := proc.Command{Path: "/usr/bin/firewall-cmd", Args: []string{"--zone=" + cmp.Or(zone, "trusted")}, Env: proc.ToolEnvironment(host != mountns.Here())}
	for _, source := range sources {
		command.Args = append(command.Args, flag+"="+source.String())
	}
	var result proc.Result
	err := host.Do(func() (err error) {
		result, err = proc.Run(ctx, command)
		return err
	})
	if err == nil && result.Status != 0 {
		return cause.New(cause.Unknown, "firewall-cmd failed").WithEvidence(cause.Evidence{Path: command.Path, ExitStatus: result.Status, Stderr: string(result.Stderr)})
	}
	return err
}
