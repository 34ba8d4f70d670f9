package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// inFiles runs a check where the paths of conflists and plugins are valid.
func (e *examiner) inFiles(check func()) {
	_ = e.source.Files().Do(func() error { // a root that cannot be entered has its own finding
		check()
		return nil
	})
}

// checkLayouts finds what keeps install from choosing, and copies of our plugins that are not this release.
func (e *examiner) checkLayouts() {
	if _, err := e.source.Layouts.Choose(); err != nil {
		e.find(UnknownLayout, Warning, cause.Of(err).Summary, cause.Of(err).Remedy)
	}
	release, _ := install.OpenRelease() // a plugin that is not beside this program is not compared
	defer release.Close()
	e.inFiles(func() {
		for _, l := range e.source.Layouts.All {
			for _, dirs := range l.SearchPaths() {
				for _, path := range release.Outdated(dirs) {
					e.find(Outdated, Warning, path+" is not the same as the one that came with this command",
						"run `portmap-shim install --binaries-only"+e.layoutFlags(l)+"` with the release that you want")
				}
			}
		}
	})
}

// layoutFlags returns the flags that a remedy needs for install to work on the layout.
func (e *examiner) layoutFlags(l layout.Layout) string {
	if len(e.source.Layouts.All) == 1 && e.source.ConfDir == "" && e.source.BinDirs == nil {
		return ""
	}
	return " " + l.Flags()
}

// checkInstalled asks a plugin, and its IPAM plugin, which versions they support.
// It reports whether the plugin is portmap-shim, under either name.
func (e *examiner) checkInstalled(ctx context.Context, n network, plugin netconf.Plugin) (ours bool) {
	e.inFiles(func() {
		ours = plugin.MapsPorts() && !n.layout.For(n.List).RunsStock(plugin.Type)
		e.checkBinary(ctx, n, plugin.Type)
		if plugin.IPAM.Type != "" {
			e.checkBinary(ctx, n, plugin.IPAM.Type)
		}
	})
	return ours
}

func (e *examiner) checkBinary(ctx context.Context, n network, name string) {
	searched, remedy := slices.Concat(n.layout.SearchPaths()...), "install it, or give the runtime's folder with --bin-dir"
	// Runtimes that share a folder of conflists each use some networks, but any of them may need our plugins.
	if name == netconf.Shim || name == netconf.Wrapper {
		if dirs := n.layout.MissingFrom(name); dirs != nil {
			searched, remedy = dirs, "run `portmap-shim install"+e.layoutFlags(n.layout)+"`"
		}
	}
	path, found := netconf.Find(name, searched)
	if !found {
		e.find(PluginMissing, Error, fmt.Sprintf("%sthere is no plugin %q in %s", n.where, name, strings.Join(searched, ", ")), remedy)
		return
	}
	switch supported, err := netconf.Versions(ctx, path); {
	case err != nil:
		e.findCause(PluginMissing, Error, n.where, err)
	case !slices.Contains(supported, n.Version):
		e.find(PluginVersion, Error, fmt.Sprintf("%sthe list has cniVersion %q, and %s supports %s", n.where, n.Version, path, strings.Join(supported, ", ")),
			"upgrade the plugin, or give the list a version that it supports")
	}
}
