package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

func (e *exam) checkConflists(ctx context.Context) {
	switch {
	case e.source.ListsErr != nil:
		e.find(UnreadableConflist, Error, e.source.ListsErr.Error(), "correct --conf-dir")
	case len(e.source.Lists) == 0:
		e.find(NoConflist, Warning, "there is no network configuration in "+e.source.ConfDir, "give the runtime's folder with --conf-dir")
	}
	for _, list := range e.source.Lists {
		if list.Err != nil {
			e.find(UnreadableConflist, Error, fmt.Sprintf("%s: %v", list.Path, list.Err), "correct the file")
			continue
		}
		where, maps := filepath.Base(list.Path)+": ", false
		if first := list.Plugins[0].Inner(); first.MapsPorts() {
			e.find(BadValue, Warning, where+first.Type+" is the first plugin, so unless its caller supplies a prevResult, ADD fails", "put it after the plugin that gives the pod its address")
		}
		for _, plugin := range list.Plugins {
			inner := plugin
			if plugin.Type == netconf.Wrapper {
				e.checkWrapper(ctx, where, list, plugin)
				if plugin.Wrapped == nil {
					continue
				}
				inner = *plugin.Wrapped
			}
			ours := e.checkInstalled(ctx, where, list, inner)
			if !ours && plugin.Type != netconf.Wrapper {
				e.checkUnwrapped(ctx, where, plugin)
			}
			// A wrapper's capabilities count, and its delegate's do not.
			if inner.MapsPorts() && !plugin.Capabilities["portMappings"] {
				e.find(NoPortMappings, Error, fmt.Sprintf("%s%s lacks the portMappings capability, so the runtime gives it no ports", where, plugin.Type),
					`add "capabilities": {"portMappings": true} beside its "type"`)
			}
			if maps = maps || inner.MapsPorts() || plugin.Capabilities["portMappings"]; inner.MapsPorts() {
				e.checkMapper(ctx, where, list, inner, ours)
			}
		}
		if !maps && (len(list.Plugins) > 1 || list.Plugins[0].Type != "loopback") {
			e.find(NoPortMappings, Warning, where+"no plugin has the portMappings capability, so host ports are ignored", "add portmap-shim to the end of the chain")
		}
	}
}

func (e *exam) checkWrapper(ctx context.Context, where string, list netconf.List, plugin netconf.Plugin) {
	e.checkInstalled(ctx, where, list, plugin)
	e.checkKeys(where, plugin)
	_, badSettings := e.source.SettingsOf(plugin.Request)
	_, badDelegate := plugin.Request.Delegation()
	e.findCause(BadValue, Error, where, errors.Join(badSettings, badDelegate))
	if inner := plugin.Inner(); plugin.Wrapped != nil && inner.Type != netconf.Shim {
		if misplaced, _ := inner.Request.Settings(); misplaced.Mode != "" || misplaced.HostRoot != "" {
			e.find(MistypedKey, Warning, where+`iptables-shim ignores "iptablesMode" and "hostRoot" inside "delegate"`, "move them out, beside the wrapper's type")
		}
	}
}

func (e *exam) checkMapper(ctx context.Context, where string, list netconf.List, plugin netconf.Plugin, ours bool) {
	e.checkKeys(where, plugin)
	settings, badSettings := e.source.SettingsOf(plugin.Request)
	options, badOptions := plugin.Request.Options()
	// Stock passes over our keys, and they would only bite after an install.
	e.findCause(BadValue, errorIf(ours), where, badSettings)
	e.findCause(BadValue, Error, where, badOptions)

	n := e.node
	if settings.Mode != n.Settings.Mode || settings.HostRoot != n.Settings.HostRoot {
		n = node.Open(settings, n.Log)
		defer n.Close()
	}
	e.checkBackEnd(ctx, n, list.Name, options)
	if err := n.MarkChain(ctx, options); cause.Is(err, cause.InvalidConfig) {
		e.findCause(MarkChainMissing, Error, where, err)
	}
}

// checkUnwrapped looks at the iptables that a plugin would find by itself.
func (e *exam) checkUnwrapped(ctx context.Context, where string, plugin netconf.Plugin) {
	if !plugin.RunsIptables() {
		return
	}
	var problem string
	switch v, found := e.source.PlainIptables(ctx); {
	case !found:
		problem = "there is none here"
	case v.Rejection != nil:
		problem = v.Rejection.Detail()
	case v.Mode != e.Mode:
		problem = fmt.Sprintf("%s is in %s mode and the node in %s mode", v.Path, v.Mode, e.Mode)
	default:
		return
	}
	remedy := "run `portmap-shim install --wrap " + plugin.Type + "`"
	if plugin.Type == netconf.Stock {
		remedy = "run `portmap-shim install`"
	}
	e.find(UnwrappedPlugin, Error, fmt.Sprintf("%s%s runs the iptables on its PATH, and %s", where, plugin.Type, problem), remedy)
}
