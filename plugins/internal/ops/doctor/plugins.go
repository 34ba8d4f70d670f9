package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// inFiles runs a check where the paths of conflists and plugins are valid.
func (e *examiner) inFiles(check func()) {
	_ = e.Files().Do(func() error { // a root that cannot be entered has its own finding
		check()
		return nil
	})
}

// runsIPAM has the reference plugins that run "ipam" as a program. Others may build it in, as Azure's does.
var runsIPAM = []string{"bridge", "dummy", "host-device", "ipvlan", "macvlan", "ptp", "tap", "vlan"}

// checkLayouts finds settings that cannot be read, and names that do not have this release.
func (e *examiner) checkLayouts() {
	if err := e.Source.Layouts.Unreadable; err != nil {
		e.find(UnknownLayout, Warning, "a runtime's settings, which may name more folders, cannot be read: "+err.Error(),
			"make them readable, or give --conf-dir and --bin-dir")
	}
	release, _ := install.OpenRelease() // a plugin that is not beside this program is not compared
	defer release.Close()
	e.inFiles(func() {
		for _, dir := range e.Source.Layouts.Installs() {
			if paths := release.Outdated(dir); paths != nil {
				e.find(Outdated, Warning, "these are not the ones that came with this command: "+inventory.Some(paths),
					"run `portmap-shim install --binaries-only` with the release that you want")
			}
		}
	})
}

func (e *examiner) checkProtected(inv *inventory.Inventory) {
	if err := install.CheckProtected(e.Source, inv); errors.Is(err, install.ErrStock) {
		e.find(NotInstalled, Warning, "a broken iptables still blocks teardown, because "+err.Error(),
			"run `portmap-shim install`; if that changes nothing, give it the runtime's folder of plugins with --bin-dir")
	}
}

// checkInstalled asks a plugin, and its IPAM plugin, which versions they support.
// It returns which of our plugins has the name, if one has.
func (e *examiner) checkInstalled(ctx context.Context, n network, plugin netconf.Plugin) (ours string) {
	e.inFiles(func() {
		ours = netconf.Identify(e.checkBinary(ctx, n, plugin.Type))
		if plugin.IPAM.Type != "" && slices.Contains(runsIPAM, plugin.Type) {
			e.checkBinary(ctx, n, plugin.IPAM.Type)
		}
	})
	return ours
}

// checkBinary returns the plugin's path, if it is found.
func (e *examiner) checkBinary(ctx context.Context, n network, name string) string {
	searched, remedy := n.layout.BinDirs, "install it, or give the runtime's folder with --bin-dir"
	if name == netconf.Shim || name == netconf.Wrapper {
		remedy = "run `portmap-shim install`"
		if named := n.layout.NamedBinDirs(); named != nil && e.BinDirs == nil {
			searched = named
		}
	}
	path, found := netconf.Find(name, searched)
	if !found {
		e.find(PluginMissing, Error,
			fmt.Sprintf("%sthere is no plugin %q in %s", n.where, name, strings.Join(searched, ", ")), remedy)
		return ""
	}
	switch supported, err := netconf.Versions(ctx, path); {
	case err != nil:
		e.findCause(PluginMissing, Error, n.where, err)
	case !slices.Contains(supported, n.Version):
		evidence := fmt.Sprintf("%sthe list has cniVersion %q, and %s supports %s",
			n.where, n.Version, path, strings.Join(supported, ", "))
		e.find(PluginVersion, Error, evidence, "upgrade the plugin, or give the list a version that it supports")
	}
	return path
}
