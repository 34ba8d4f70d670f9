package install

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// checkAdd asks whether an ADD could succeed in each network that maps ports; if
// there is none, in one that has no keys.
func checkAdd(ctx context.Context, s *inventory.Source, wrap []string) error {
	check := func(where string, request *config.Request) error {
		var failures []error
		for _, failure := range logging.Causes(ready(ctx, s, request)) {
			if failures == nil {
				failure.Summary = "nothing was changed, because an ADD would fail " + where + ": " + failure.Summary
			}
			failures = append(failures, failure)
		}
		return errors.Join(failures...)
	}
	checked := false
	for _, list := range s.Lists {
		for _, plugin := range unwrapped(list) {
			if slices.Contains(wrap, plugin.Type) && plugin.RunsIptables() {
				// Wrapped, it gets an iptables of the node's mode or none.
				onlyIptables, _ := config.Parse([]byte(`{"backend": "iptables"}`))
				if err := check("with "+plugin.Type+" wrapped", onlyIptables); err != nil {
					return err
				}
			}
			if plugin.MapsPorts() {
				if err := check("with "+list.Path, plugin.Request); err != nil {
					return err
				}
				checked = true
			}
		}
	}
	if checked {
		return nil
	}
	return check("on this node", &config.Request{})
}

func ready(ctx context.Context, s *inventory.Source, request *config.Request) error {
	settings, badSettings := s.SettingsOf(request)
	options, badOptions := request.Options()
	if err := errors.Join(badSettings, badOptions); err != nil {
		return err
	}
	n := node.Open(settings, s.Node.Log)
	defer n.Close()
	ctx, cancel := context.WithTimeout(ctx, settings.Timeout)
	defer cancel()
	if _, err := n.Ready(ctx, options); err != nil {
		return err
	}
	return n.MarkChain(ctx, options)
}

// unwrapped returns a list's plugins, with each delegate in its wrapper's place.
func unwrapped(list netconf.List) []netconf.Plugin {
	plugins := slices.Clone(list.Plugins)
	for i, plugin := range plugins {
		plugins[i] = plugin.Inner()
	}
	return plugins
}

// noteDoubts tells of what checkAdd cannot judge from here.
func (r *run) noteDoubts() {
	for _, list := range r.Site.Lists {
		if list.Err == nil && !slices.ContainsFunc(unwrapped(list), func(p netconf.Plugin) bool { return !isAbsent(r.bin(p.Type)) }) &&
			slices.ContainsFunc(unwrapped(list), netconf.Plugin.MapsPorts) {
			r.Report(Action{Kind: Note, Path: r.BinDir, Detail: "it has none of the plugins of " + list.Path + "; unless the runtime looks there, every ADD will fail"})
		}
		for _, plugin := range unwrapped(list) {
			if doubt := inventory.UnseenHostRoot(plugin.Request); doubt != "" && plugin.MapsPorts() {
				r.Report(Action{Kind: Note, Path: list.Path, Detail: doubt})
			}
		}
	}
}

// checkWrap refuses a type that looks mistyped. One that is installed and unused
// passes, so that one command can serve nodes whose conflists differ.
func (r *run) checkWrap(types []string) error {
	var used []string
	var unread string
	for _, list := range r.Site.Lists {
		if list.Err != nil {
			unread += fmt.Sprintf(", and %s cannot be read (%v)", list.Path, list.Err)
		}
		for _, plugin := range unwrapped(list) {
			used = including(used, plugin.Type)
		}
	}
	for _, name := range types {
		if slices.Contains(used, name) {
			continue
		}
		if _, installed := netconf.Find(name, []string{r.BinDir}); !installed {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("nothing was changed, because --wrap %q is no plugin in %s or in the networks of %s, which have %q%s",
				name, r.BinDir, r.Site.ConfDir, used, unread)).WithRemedy("correct that, and try again")
		}
		r.Report(Action{Kind: Note, Path: r.Site.ConfDir, Detail: fmt.Sprintf("no network there has a plugin %q to wrap%s", name, unread)})
	}
	return nil
}
