// Package layout finds the folders in which a node's runtimes keep their conflists
// and plugins. It reads the runtimes' own settings, and changes nothing.
//
// No library serves: each runtime's loader of settings brings most of the runtime
// with it. The package is apart from netconf so that iptables-shim does not link
// the TOML decoder.
package layout

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// Node is what was found.
type Node struct {
	// All has a layout for each folder that has networks. On a node with none yet, it has those where they are expected.
	All []Layout
	// Installs are the folders of plugins in which install was run.
	Installs []string
	// WatchDirs are those in which a change may call for another install. Some may not exist yet.
	WatchDirs []string

	// chosen and undecided are the results of Choose.
	chosen    []Layout
	undecided error
	// unreadable tells of a runtime's settings, which may name other folders than were found.
	unreadable error
	// knownBinDirs are found with no help from BinDirsFile.
	knownBinDirs []string
}

// Find looks at the node whose files are in a place. A folder that is given is taken as it is.
// The paths are valid in that place, so the methods of a Layout must be called there.
func Find(files mountns.Namespace, confDir string, binDirs []string) (n Node) {
	err := files.Do(func() error {
		n = survey(confDir, binDirs)
		n.chosen, n.undecided = n.choose()
		return nil
	})
	if err != nil {
		return Node{All: []Layout{{ConfDir: confDir, BinDirs: []string{netconf.DefaultBinDir}, Err: err}}, undecided: err}
	}
	return n
}

// ListsOf returns the networks of the layouts.
func ListsOf(layouts []Layout) (lists []netconf.List) {
	for _, l := range layouts {
		lists = append(lists, l.Lists...)
	}
	return lists
}

func survey(confDir string, binDirs []string) (n Node) {
	runtimes, unreadable := findRuntimes()
	if confDir == "" || binDirs == nil {
		n.unreadable = unreadable
	}
	var confDirs []string
	n.knownBinDirs = slices.Clone(usualBinDirs)
	for _, r := range runtimes {
		confDirs, n.knownBinDirs = addPaths(confDirs, r.ConfDir), addPaths(n.knownBinDirs, r.BinDirs...)
	}
	searched := binDirs
	if searched == nil {
		searched = addPaths(slices.Clone(n.knownBinDirs), RememberedBinDirs()...)
	}
	n.Installs = filter(searched, hasInstall)
	for _, dir := range n.Installs {
		confDirs = addPaths(confDirs, installedConfDirs(dir)...)
	}
	if confDirs = addPaths(confDirs, defaultConfDir()); confDir != "" {
		confDirs = []string{confDir}
		n.Installs = prefer(n.Installs, func(binDir string) bool { return Contains(installedConfDirs(binDir), confDir) })
	}

	n.WatchDirs = slices.Clone(searched)
	for _, dir := range confDirs {
		l := Layout{ConfDir: dir, BinDirs: binDirs, given: binDirs != nil}
		l.Lists, l.Err = netconf.Load(dir)
		l.Runtimes = filter(runtimes, func(r Runtime) bool { return sameDir(r.ConfDir, dir) })
		l.installs = filter(n.Installs, func(binDir string) bool { return Contains(installedConfDirs(binDir), dir) })
		if !l.given {
			l.chooseBinDirs()
		}
		n.All, n.WatchDirs = append(n.All, l), addPaths(n.WatchDirs, l.confFolders()...)
	}
	n.All = prefer(n.All, Layout.usesGivenBinDir)
	n.All = prefer(n.All, func(l Layout) bool { return l.Lists != nil || l.Err != nil })
	if n.All[0].Lists == nil {
		n.All = prefer(n.All, func(l Layout) bool { return l.Runtimes != nil || l.installs != nil })
	}
	return n
}

// usesGivenBinDir ties --bin-dir to the conflists of the runtime that searches that folder.
func (l Layout) usesGivenBinDir() bool {
	if !l.given {
		return false
	}
	searches := func(r Runtime) bool { return Contains(r.BinDirs, l.BinDirs[0]) }
	isUsual := l.ConfDir == defaultConfDir() && l.Lists != nil && Contains(usualBinDirs, l.BinDirs[0])
	return isUsual || l.installs != nil || slices.ContainsFunc(l.Runtimes, searches)
}

// confFolders returns ConfDir, its subfolders, and the folders to which its files are linked.
func (l Layout) confFolders() []string {
	dirs := append([]string{l.ConfDir}, netconf.Subfolders(l.ConfDir)...)
	for _, list := range l.Lists {
		if target, err := filepath.EvalSymlinks(list.Path); err == nil {
			dirs = append(dirs, filepath.Dir(target))
		}
	}
	return dirs
}

// IsKnownBinDir reports whether a later Find would look in the folder without being told.
func (n Node) IsKnownBinDir(dir string) bool { return Contains(n.knownBinDirs, dir) }

// Choose returns the layouts that install works on: those that it was run on before,
// or else the only one in use. Its error lists the flags for each choice.
func (n Node) Choose() ([]Layout, error) { return n.chosen, n.undecided }

func (n Node) choose() ([]Layout, error) {
	if n.unreadable != nil {
		return nil, cause.Wrap(cause.InvalidConfig, fmt.Errorf("a runtime's settings cannot be read, so its folders are not known: %w", n.unreadable)).
			WithRemedy("correct the file, or give both --conf-dir and --bin-dir")
	}
	layouts := prefer(n.All, Layout.MapsPorts)
	layouts = prefer(layouts, func(l Layout) bool { return l.installs != nil })
	if layouts[0].installs == nil {
		// Conflists whose plugins are nowhere were left by a runtime that is gone.
		layouts = prefer(layouts, Layout.HasPlugins)
	}
	if (len(layouts) == 1 || layouts[0].installs != nil) && !slices.ContainsFunc(layouts, func(l Layout) bool { return l.Ambiguous }) {
		return layouts, nil
	}
	var choices []string
	for _, l := range layouts {
		for _, dir := range l.BinDirs {
			l.BinDirs = []string{dir}
			choices = append(choices, strings.TrimSuffix("`"+l.Flags()+"` for "+l.runtimeNames(), " for "))
		}
	}
	return nil, cause.New(cause.InvalidConfig, "this node has more than one layout of conflists and plugins").
		WithRemedy("choose one with " + strings.Join(choices, ", or "))
}
