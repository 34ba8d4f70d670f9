package layout

import (
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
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
	conjunction := " and "
	if l.Ambiguous {
		conjunction = " or "
	}
	folders := fmt.Sprintf("conflists in %s, plugins in %s", l.ConfDir, strings.Join(l.BinDirs, conjunction))
	switch {
	case l.Runtimes != nil:
		return l.runtimeNames() + " with " + folders
	case l.Lists == nil && !l.given:
		return "no runtime and no network; assuming " + folders
	}
	return folders
}

func (l Layout) runtimeNames() string {
	var names []string
	for _, r := range l.Runtimes {
		names = append(names, r.Name)
	}
	return strings.Join(names, " and ")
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
	return pluginType == netconf.Stock && !l.FindsShim(pluginType)
}

// FindsShim reports whether a type leads every runtime to some release of portmap-shim.
func (l Layout) FindsShim(pluginType string) bool {
	return !slices.ContainsFunc(l.SearchPaths(), func(dirs []string) bool {
		path, _ := netconf.Find(pluginType, dirs)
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

// MapsPorts reports whether one of the networks has stock portmap or portmap-shim.
func (l Layout) MapsPorts() bool { return slices.ContainsFunc(l.Lists, netconf.List.MapsPorts) }

// Flags returns the flags that select the layout.
func (l Layout) Flags() string {
	flags := "--conf-dir " + shellWord(l.ConfDir)
	if len(l.BinDirs) == 1 {
		flags += " --bin-dir " + shellWord(l.BinDirs[0])
	}
	return flags
}

func shellWord(path string) string {
	if !strings.ContainsAny(path, " \t\n\"'`$\\;&|<>()*?[]{}#!~") {
		return path
	}
	return "'" + strings.ReplaceAll(path, "'", `'\''`) + "'"
}
