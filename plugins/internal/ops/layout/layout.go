// Package layout finds the folders in which a node's runtimes may keep their conflists and plugins.
//
// It takes every folder that any settings or flags name, and does not work out which of them a runtime
// prefers. Installing in a folder that nothing searches does no harm.
package layout

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// usualBinDirs are where distributions and cloud providers put plugins.
var usualBinDirs = []string{
	netconf.DefaultBinDir, "/usr/local/libexec/cni", "/usr/local/lib/cni", "/usr/libexec/cni", "/usr/lib/cni",
	"/var/lib/cni/bin", "/home/kubernetes/bin",
}

// Node is what was found.
type Node struct {
	// All has a layout for each folder that has networks, or else one for the folder where they are expected.
	All []Layout
	// BinDirs are the folders of plugins: those that were given, or else all that were found.
	BinDirs []string
	// WatchDirs are those in which a change may call for another install. Some may not exist yet.
	WatchDirs []string
	// Runtimes are all that were found, whatever folders were given.
	Runtimes []Runtime
	// Unreadable is why some settings, which may name more folders, were left out.
	Unreadable error

	// knownBinDirs are found with no help from BinDirsFile.
	knownBinDirs []string
}

// Layout is one folder of conflists, and the folders of the plugins that they may lead to.
type Layout struct {
	ConfDir string `json:"confDir"`
	// BinDirs are the node's, with those that the Runtimes name first.
	BinDirs []string `json:"binDirs"`
	// Runtimes are those that may use ConfDir.
	Runtimes []Runtime `json:"runtimes,omitempty"`
	// Lists are the networks in ConfDir, and Err is why it cannot be read.
	Lists []netconf.List `json:"-"`
	Err   error          `json:"-"`
}

func (l Layout) String() string {
	var names []string
	for _, r := range l.Runtimes {
		names = append(names, r.Name)
	}
	folders := fmt.Sprintf("conflists in %s, plugins in %s", l.ConfDir, strings.Join(l.BinDirs, " and "))
	if names == nil {
		return folders
	}
	return strings.Join(names, " and ") + " with " + folders
}

// NamedBinDirs returns the folders of plugins that the runtimes' settings name.
func (l Layout) NamedBinDirs() (dirs []string) {
	for _, r := range l.Runtimes {
		dirs = addPaths(dirs, r.BinDirs...)
	}
	return filter(dirs, hasFiles)
}

// Find looks at the node whose files are in a place. A folder that is given is taken as it is.
// The paths are valid in that place, so methods must be called there.
func Find(files mountns.Namespace, confDir string, binDirs []string) (n Node) {
	err := files.Do(func() error {
		n.Runtimes, n.Unreadable = findRuntimes()
		n.findBinDirs(binDirs)
		n.findLayouts(confDir)
		return nil
	})
	if err != nil {
		n.All = []Layout{{ConfDir: confDir, Err: err}}
	}
	return n
}

func (n *Node) findBinDirs(given []string) {
	n.knownBinDirs = slices.Clone(usualBinDirs)
	for _, r := range n.Runtimes {
		n.knownBinDirs = addPaths(n.knownBinDirs, r.BinDirs...)
	}
	if given != nil {
		n.BinDirs, n.WatchDirs = addPaths(nil, given...), slices.Clone(given)
		return
	}
	n.WatchDirs = addPaths(slices.Clone(n.knownBinDirs), RememberedBinDirs()...)
	n.BinDirs = addPaths(nil, filter(n.WatchDirs, hasFiles)...)
	if n.BinDirs == nil {
		n.BinDirs = []string{netconf.DefaultBinDir}
	}
}

func (n *Node) findLayouts(given string) {
	confDirs := []string{given}
	if given == "" {
		confDirs = []string{defaultConfDir()}
		for _, r := range n.Runtimes {
			confDirs = addPaths(confDirs, r.ConfDir)
		}
		for _, dir := range n.BinDirs {
			confDirs = addPaths(confDirs, installedConfDirs(dir)...)
		}
	}
	for _, dir := range confDirs {
		l := Layout{ConfDir: dir}
		l.Lists, l.Err = netconf.Load(dir)
		l.Runtimes = filter(n.Runtimes, func(r Runtime) bool { return SameDir(r.ConfDir, dir) })
		named := l.NamedBinDirs()
		l.BinDirs = addPaths(filter(n.BinDirs, func(dir string) bool { return contains(named, dir) }), n.BinDirs...)
		n.All = append(n.All, l)
		n.WatchDirs = addPaths(n.WatchDirs, append(netconf.Subfolders(dir), dir)...)
	}
	inUse := filter(n.All, func(l Layout) bool { return l.Lists != nil || l.Err != nil })
	if n.All = n.All[:1]; inUse != nil {
		n.All = inUse
	}
}

// IsKnownBinDir reports whether a later Find would look in the folder without being told.
func (n Node) IsKnownBinDir(dir string) bool { return contains(n.knownBinDirs, dir) }

// Installs returns the folders of plugins in which install was run.
func (n Node) Installs() []string { return filter(n.BinDirs, hasInstall) }

// ListsOf returns the networks of the layouts.
func ListsOf(layouts []Layout) (lists []netconf.List) {
	for _, l := range layouts {
		lists = append(lists, l.Lists...)
	}
	return lists
}

func hasFiles(dir string) bool {
	entries, _ := os.ReadDir(dir)
	return len(entries) > 0
}

// SameDir reports whether two paths lead to one folder.
func SameDir(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return filepath.Clean(a) == filepath.Clean(b) || os.SameFile(first, second)
}

// contains reports whether one of the paths leads to the same file as path.
func contains(paths []string, path string) bool {
	return slices.ContainsFunc(paths, func(other string) bool { return SameDir(other, path) })
}

// addPaths appends the paths that the list does not have yet, under any name.
func addPaths(list []string, paths ...string) []string {
	for _, path := range paths {
		if !contains(list, path) {
			list = append(list, filepath.Clean(path))
		}
	}
	return list
}

func filter[T any](items []T, keep func(T) bool) (kept []T) {
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}
