package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// checkInstalled asks a plugin, and its IPAM plugin, which versions they speak.
// It reports whether the plugin is portmap-shim, under either name.
func (e *exam) checkInstalled(ctx context.Context, where string, list netconf.List, plugin netconf.Plugin) (ours bool) {
	ours = plugin.Type == netconf.Shim
	_ = e.source.Files().Do(func() error { // a root that cannot be entered has its own finding
		for _, name := range []string{plugin.Type, plugin.IPAM.Type} {
			path, found := netconf.Find(name, e.binDirs)
			if !found {
				if name != "" {
					e.find(PluginMissing, Error, fmt.Sprintf("%sthere is no plugin %q in %s", where, name, strings.Join(e.binDirs, ", ")),
						"install it, or give the runtime's folder with --bin-dir")
				}
				continue
			}
			ours = ours || name == netconf.Stock && netconf.IsShim(path)
			switch spoken, err := netconf.Versions(ctx, path); {
			case err != nil:
				e.findCause(PluginMissing, Error, where, err)
			case !slices.Contains(spoken, list.Version):
				e.find(PluginVersion, Error, fmt.Sprintf("%sthe list has cniVersion %q, and %s speaks %s", where, list.Version, path, strings.Join(spoken, ", ")),
					"upgrade the plugin, or give the list a version that it speaks")
			}
		}
		return nil
	})
	return ours
}
