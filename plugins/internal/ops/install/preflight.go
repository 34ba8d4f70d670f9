package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// checkAdd asks whether an ADD could succeed in each network that maps ports; if
// there is none, in one that has no keys.
func checkAdd(ctx context.Context, s *inventory.Source, layouts []layout.Layout, wrap []string) error {
	check := func(where string, request *config.Request) error {
		var failures []error
		for _, failure := range logging.Causes(ready(ctx, s, request)) {
			if failures == nil {
				failure.Summary = "no conflist was changed, because an ADD would fail " + where + ": " + failure.Summary
			}
			failures = append(failures, failure)
		}
		return errors.Join(failures...)
	}
	checked := false
	for _, list := range layout.ListsOf(layouts) {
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

// lacksOurPlugin reports whether a conflist names one of our plugins, and its runtime cannot find it.
func lacksOurPlugin(s *inventory.Source, layouts []layout.Layout) (lacks bool) {
	_ = s.Files().Do(func() error { // the layouts were found there
		for _, l := range layouts {
			for _, list := range l.Lists {
				lacks = lacks || slices.ContainsFunc(list.Plugins, func(p netconf.Plugin) bool {
					return (p.Type == netconf.Shim || p.Type == netconf.Wrapper) && l.MissingFrom(p.Type) != nil
				})
			}
		}
		return nil
	})
	return lacks
}

// checkLayouts refuses to make a conflist name a plugin that its runtime would not find.
func (r *run) checkLayouts(layouts []layout.Layout, options Options) error {
	for _, l := range layouts {
		if l.Err != nil {
			return l.Err
		}
		edits := !options.BinariesOnly && (len(options.Wrap) > 0 || !options.AsPortmap && l.MapsPorts())
		if err := l.CheckReachable(); err != nil && edits && !options.Force {
			return cause.Wrap(cause.InvalidConfig, fmt.Errorf("nothing was changed, because every new pod of %s would fail: %w", l.ConfDir, err)).
				WithRemedy("leave out --bin-dir, or give --force if the runtime does search that folder")
		}
		r.noteDoubts(l)
	}
	for _, other := range r.Source.Layouts.All {
		if other.MapsPorts() && !slices.ContainsFunc(layouts, func(l layout.Layout) bool { return l.ConfDir == other.ConfDir }) {
			r.note(other.ConfDir, "its networks are left as they are; to include them, run install again with "+other.Flags())
		}
	}
	return r.checkWrap(layouts, options.Wrap)
}

// noteDoubts reports what looks wrong, but may be right where the runtime runs.
func (r *run) noteDoubts(l layout.Layout) {
	if l.MapsPorts() && !l.HasPlugins() {
		r.note(strings.Join(l.BinDirs, ", "), "it has none of the plugins that "+l.ConfDir+" names; unless the runtime looks there, every ADD will fail")
	}
	for _, list := range l.Lists {
		for _, plugin := range unwrapped(list) {
			if doubt := inventory.UnseenHostRoot(plugin.Request); doubt != "" && plugin.MapsPorts() {
				r.note(list.Path, doubt)
			}
		}
	}
}

// checkWrap refuses a type that looks mistyped. One that is installed and unused
// passes, so that one command can serve nodes whose conflists differ.
func (r *run) checkWrap(layouts []layout.Layout, types []string) error {
	var used []string
	var unread string
	for _, list := range layout.ListsOf(layouts) {
		if list.Err != nil {
			unread += fmt.Sprintf(", and %s cannot be read (%v)", list.Path, list.Err)
		}
		for _, plugin := range unwrapped(list) {
			used = appendNew(used, plugin.Type)
		}
	}
	confDir, binDirs := layouts[0].ConfDir, binDirsOf(layouts)
	for _, name := range types {
		if slices.Contains(used, name) {
			continue
		}
		if _, installed := netconf.Find(name, binDirs); !installed {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("nothing was changed, because --wrap %q names no plugin in %s or in the networks of %s, which have %q%s",
				name, strings.Join(binDirs, ", "), confDir, used, unread)).WithRemedy("correct that, and try again")
		}
		r.note(confDir, fmt.Sprintf("no network there has a plugin %q to wrap%s", name, unread))
	}
	return nil
}
