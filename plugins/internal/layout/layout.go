package layout

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// Layout is one folder of conflists, and the folders of the plugins that they name.
type Layout struct {
	ConfDir string `json:"confDir"`
	// BinDirs are where our plugins belong. If Ambiguous, they belong in only one of them.
	BinDirs   []string `json:"binDirs"`
	Ambiguous bool     `json:"ambiguous,omitempty"`
	// Runtimes are those known to use ConfDir.
	Runtimes []Runtime `json:"runtimes,omitempty"`
	// Lists are the networks in ConfDir, and Err is why it cannot be read.
	Lists []netconf.List `json:"-"`
	Err   error          `json:"-"`

	// installs are the folders of plugins with which install was run on ConfDir.
	installs []string
	// given is true if BinDirs come from a flag.
	given bool
}

func (l Layout) String() string {
	var names []string
	for _, r := range l.Runtimes {
		names = append(names, r.Name)
	}
	text := fmt.Sprintf("conflists in %s, plugins in %s", l.ConfDir, strings.Join(l.BinDirs, map[bool]string{false: " and ", true: " or "}[l.Ambiguous]))
	if names == nil {
		return text
	}
	return strings.Join(names, " and ") + " with " + text
}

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

// SearchPaths returns the folders in which the networks' plugins are looked for, one list for each runtime.
func (l Layout) SearchPaths() (paths [][]string) {
	for _, r := range l.Runtimes {
		if l.canRun(r) && (!l.given || len(l.BinDirs) == 1 && Contains(r.BinDirs, l.BinDirs[0])) {
			paths = append(paths, r.BinDirs)
		}
	}
	if paths == nil {
		return [][]string{l.BinDirs}
	}
	return paths
}

// For narrows the layout to the runtimes that a network is meant for: the one that
// made it, or else those that make no networks of their own.
func (l Layout) For(list netconf.List) Layout {
	maker := list.Manager()
	l.Runtimes = prefer(filter(l.Runtimes, l.canRun), func(r Runtime) bool { return r.Name == maker || maker == "" && !r.makesNetworks() })
	return l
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

// SubnetReader names the runtime, if any, that finds the subnets in use by reading
// this plugin of the list. It would not know the plugin inside a wrapper.
func (l Layout) SubnetReader(list netconf.List, pluginType string) string {
	if list.Multus != nil || !slices.Contains([]string{"bridge", "macvlan", "ipvlan"}, pluginType) {
		return ""
	}
	for _, r := range l.Runtimes {
		if list.Manager() == "" && r.makesNetworks() {
			return r.Name
		}
	}
	return list.Manager()
}

// RunsStock reports whether a type is stock's, and does not lead every runtime to portmap-shim.
func (l Layout) RunsStock(pluginType string) bool {
	return pluginType == netconf.Stock && slices.ContainsFunc(l.SearchPaths(), func(dirs []string) bool {
		path, _ := netconf.Find(netconf.Stock, dirs)
		return !netconf.IsShim(path)
	})
}

// MissingFrom returns the search path of a runtime that cannot find a plugin; nil if all can.
func (l Layout) MissingFrom(pluginType string) []string {
	for _, dirs := range l.SearchPaths() {
		if _, found := netconf.Find(pluginType, dirs); !found {
			return dirs
		}
	}
	return nil
}

// ConflistWriter names the program, if one is known, that writes a file and would write it again.
func (l Layout) ConflistWriter(path string) string {
	for _, list := range l.Lists {
		if list.Path != path || list.Err != nil {
			continue
		}
		switch first := list.Plugins[0].Inner(); {
		case len(l.Runtimes) > 0 && l.Runtimes[0].Name == k3s:
			return k3s
		case first.IsMultus(), first.Type == "flannel", first.Type == "calico":
			return first.Type
		}
		return list.Manager()
	}
	return ""
}
