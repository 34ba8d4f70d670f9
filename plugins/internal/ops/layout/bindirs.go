package layout

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// types are those of the plugins, other than ours, that the networks need.
func (l Layout) types() (types []string) {
	for _, list := range l.Lists {
		for _, p := range list.Plugins {
			if p = p.Inner(); p.MapsPorts() {
				types = append(types, netconf.Stock)
			} else if p.Type != netconf.Wrapper {
				types = append(types, p.Type, p.IPAM.Type)
			}
		}
	}
	if types == nil {
		return referencePlugins
	}
	return types
}

func (l Layout) withPlugins(dirs []string) []string { return withPlugins(dirs, l.types()) }

// HasPlugins reports whether BinDirs have any of the plugins that the networks need.
func (l Layout) HasPlugins() bool { return l.withPlugins(l.BinDirs) != nil }

// canRun is false for a runtime that finds none of the networks' plugins, and so cannot be using them.
func (l Layout) canRun(r Runtime) bool { return l.withPlugins(r.BinDirs) != nil }

// chooseBinDirs goes by the runtimes' settings, or else by where the plugins are.
func (l *Layout) chooseBinDirs() {
	if runtimes := filter(l.Runtimes, l.canRun); runtimes != nil {
		// An earlier install in another folder that is in use gets the upgrade too.
		l.Runtimes, l.BinDirs = runtimes, addPaths(l.binDirsFor(runtimes), l.withPlugins(l.installs)...)
		return
	}
	choices := l.withPlugins(addPaths(slices.Clone(l.installs), usualBinDirs...))
	for _, r := range l.Runtimes {
		choices = addPaths(choices, r.BinDirs[:min(1, len(r.BinDirs))]...)
	}
	if choices == nil {
		choices = l.installs
	}
	if choices == nil {
		choices = []string{netconf.DefaultBinDir}
	}
	l.BinDirs = prefer(choices, hasInstall)
	l.Ambiguous = len(l.BinDirs) > 1 && !hasInstall(l.BinDirs[0])
}

// binDirsFor returns one folder that all the runtimes search, or else one for each of them.
func (l Layout) binDirsFor(runtimes []Runtime) (dirs []string) {
	searchedByAll := func(dir string) bool {
		return !slices.ContainsFunc(runtimes, func(r Runtime) bool { return !Contains(r.BinDirs, dir) })
	}
	for _, r := range runtimes {
		candidates := prefer(prefer(r.BinDirs, searchedByAll), hasInstall)
		// Beside the stock portmap that the runtime finds, since --as-portmap replaces that one.
		best := slices.Concat(withPlugins(candidates, []string{netconf.Stock}), l.withPlugins(candidates), candidates)[0]
		if !slices.ContainsFunc(dirs, func(dir string) bool { return Contains(r.BinDirs, dir) }) {
			dirs = append(dirs, best)
		}
	}
	return dirs
}

// WithStockDirs adds to BinDirs each folder in which a network's runtime finds
// portmap, since that is the name to take. Folders that were given stay as they are.
func (l Layout) WithStockDirs() Layout {
	for _, list := range l.Lists {
		for _, dirs := range l.For(list).SearchPaths() {
			if path, found := netconf.Find(netconf.Stock, dirs); found && list.MapsPorts() && !l.given {
				l.BinDirs = addPaths(slices.Clone(l.BinDirs), filepath.Dir(path))
			}
		}
	}
	return l
}

// CheckReachable returns an error if a runtime that runs these networks would not find our plugins in BinDirs.
func (l Layout) CheckReachable() error {
	ours := strings.Join(l.BinDirs, ", ")
	runtimes := filter(l.Runtimes, l.canRun)
	for _, r := range runtimes {
		_, installed := netconf.Find(netconf.Shim, r.BinDirs)
		if !installed && !slices.ContainsFunc(r.BinDirs, func(dir string) bool { return Contains(l.BinDirs, dir) }) {
			return fmt.Errorf("%s looks for plugins in %s, and not in %s", r.Name, strings.Join(r.BinDirs, ", "), ours)
		}
	}
	if elsewhere := l.withPlugins(usualBinDirs); runtimes == nil && elsewhere != nil && !l.HasPlugins() {
		return fmt.Errorf("the other plugins are in %s, and none is in %s", strings.Join(elsewhere, ", "), ours)
	}
	return nil
}
