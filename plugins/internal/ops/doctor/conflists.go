package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/utils"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// longestName leaves room for "-CONTAINER-eth0" in the name of the runtime's cache file.
const longestName = unix.NAME_MAX - 70

// network is a list under examination.
type network struct {
	netconf.List
	layout layout.Layout
	// where starts the evidence of each finding about it.
	where string
}

func (e *examiner) checkConflists(ctx context.Context) {
	e.checkLayouts()
	for _, l := range e.Report.Layouts {
		switch {
		case l.Err != nil:
			e.find(UnreadableConflist, Error, l.Err.Error(), "correct --conf-dir")
		case len(l.Lists) == 0:
			e.find(NoConflist, Warning, "there is no network configuration in "+l.ConfDir,
				"give the runtime's folder with --conf-dir")
		}
		for _, list := range l.Lists {
			name, _ := filepath.Rel(l.ConfDir, list.Path)
			if list.Err != nil || len(e.Report.Layouts) > 1 {
				name = list.Path
			}
			if list.Multus != nil {
				name += fmt.Sprintf(", delegate %q", list.Name)
			}
			e.checkNetwork(ctx, network{list, l, name + ": "})
		}
	}
}

func (e *examiner) checkNetwork(ctx context.Context, n network) {
	if n.Err != nil {
		e.find(UnreadableConflist, Error, n.where+n.Err.Error(), "correct the file")
		return
	}
	if utils.ValidateNetworkName(n.Name) != nil || len(n.Name) > longestName {
		e.find(BadNetworkName, Error, fmt.Sprintf("%sruntimes refuse the network name %q, so every ADD fails", n.where, n.Name),
			fmt.Sprintf(`give it a "name" of at most %d letters, digits, "_", "." and "-", which starts with a letter or digit`,
				longestName))
	}
	first := n.Plugins[0].Inner()
	if first.MapsPorts() {
		e.find(BadValue, Warning,
			n.where+first.Type+" is the first plugin, so unless its caller supplies a prevResult, ADD fails",
			"put it after the plugin that gives the pod its address")
	}
	// A Multus that has delegates is judged with each of them.
	needsPorts := len(n.WithDelegates()) == 1 && (len(n.Plugins) > 1 || first.Type != "loopback")
	// Beside a network that maps ports, one that does not is taken to be meant so.
	needsPorts = needsPorts && (n.MapsPorts() || !slices.ContainsFunc(n.layout.Lists, netconf.List.MapsPorts))
	if problem, remedy := n.PortMappingsProblem(); problem != "" && needsPorts {
		e.find(NoPortMappings, errorIf(n.MapsPorts()), n.where+problem, remedy)
	}
	for _, plugin := range n.Plugins {
		e.checkPlugin(ctx, n, plugin)
	}
}

func (e *examiner) checkPlugin(ctx context.Context, n network, plugin netconf.Plugin) {
	if plugin.Type == netconf.Wrapper {
		if e.checkWrapper(ctx, n, plugin); plugin.Wrapped == nil {
			return
		}
	}
	inner := plugin.Inner()
	ours := e.checkInstalled(ctx, n, inner)
	if ours == "" && plugin.Type != netconf.Wrapper {
		e.checkUnwrapped(ctx, n, plugin)
	}
	if ours == netconf.Wrapper && !inner.MapsPorts() {
		_, badSettings := e.SettingsOf(inner.Request)
		e.findCause(BadValue, Warning, n.where+inner.Type+" runs unwrapped: ", badSettings)
	}
	if inner.MapsPorts() {
		e.checkMapper(ctx, n.where, n.Name, inner, ours == netconf.Shim || inner.Type == netconf.Shim)
	}
}

func (e *examiner) checkWrapper(ctx context.Context, n network, plugin netconf.Plugin) {
	where, inner := n.where, plugin.Inner()
	e.checkInstalled(ctx, n, plugin)
	// podman and nerdctl find the subnets in use by reading each network's first plugin.
	file := filepath.Base(n.Path)
	if inner.Type == "bridge" && (strings.Contains(file, "podman") || strings.Contains(file, "nerdctl")) {
		e.find(BadValue, Warning,
			where+"bridge is inside a wrapper, so podman and nerdctl do not see its subnet and may give it to another network",
			"take the wrapper out, and run `portmap-shim install`, which wraps bridge under its own name")
	}
	e.checkKeys(where, plugin)
	_, badSettings := e.SettingsOf(plugin.Request)
	_, badDelegate := plugin.Request.Delegation()
	e.findCause(BadValue, Error, where, errors.Join(badSettings, badDelegate))
	if plugin.Wrapped != nil && inner.Type != netconf.Shim {
		if misplaced, _ := inner.Request.Settings(); misplaced.Mode != "" || misplaced.HostRoot != "" {
			e.find(MistypedKey, Warning, where+`iptables-shim ignores "iptablesMode" and "hostRoot" inside "delegate"`,
				"move them out, beside the wrapper's type")
		}
	}
}

func (e *examiner) checkMapper(ctx context.Context, where, networkName string, plugin netconf.Plugin, ours bool) {
	e.checkKeys(where, plugin)
	settings, badSettings := e.SettingsOf(plugin.Request)
	options, badOptions := plugin.Request.Options()
	// Stock ignores our keys, so a bad one matters only after an install.
	e.findCause(BadValue, errorIf(ours), where, badSettings)
	e.findCause(BadValue, Error, where, badOptions)

	n := e.Node
	if settings.Mode != n.Settings.Mode || settings.HostRoot != n.Settings.HostRoot {
		n = node.Open(settings, n.Log)
		defer n.Close()
	}
	e.checkBackEnd(ctx, n, networkName, options)
	if err := n.MarkChain(ctx, options); cause.Is(err, cause.InvalidConfig) {
		e.findCause(MarkChainMissing, Error, where, err)
	}
}

// checkUnwrapped looks at the iptables that a plugin would find by itself.
func (e *examiner) checkUnwrapped(ctx context.Context, n network, plugin netconf.Plugin) {
	if !chained.RunsIptables(plugin.Type, plugin.Request.Text) {
		return
	}
	var problem string
	switch v, found := e.PlainIptables(ctx); {
	case !found:
		problem = "there is none here"
	case v.Rejection != nil:
		problem = v.Rejection.Detail()
	case v.Mode != e.Mode:
		problem = fmt.Sprintf("%s is in %s mode and the node in %s mode", v.Path, v.Mode, e.Mode)
	default:
		return
	}
	e.find(UnwrappedPlugin, Error, fmt.Sprintf("%s%s runs the iptables on its PATH, and %s", n.where, plugin.Type, problem),
		"run `portmap-shim install`")
}
