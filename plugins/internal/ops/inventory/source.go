// Package inventory is the read path. It takes one snapshot of the rules, the
// records, libcni's cache and the pods' namespaces, and joins them into the state
// of each attachment. It changes nothing.
package inventory

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Options are the flags that every command has.
type Options struct {
	// ConfDir and BinDirs are found on the node if they are empty.
	ConfDir string
	BinDirs []string
	// DataDir, if set, is the only one that is looked at.
	DataDir string
	// HostRoot, if set, is the root below which all other paths are meant.
	HostRoot string
}

// Files is the place in which the paths of conflists and plugins hold.
func (o Options) Files() mountns.Namespace { return mountns.Root(o.HostRoot) }

// Source is what a snapshot is taken of: the node, as its conflists describe it.
type Source struct {
	Options
	Layouts layout.Node
	// Lists are the networks of all layouts.
	Lists []netconf.List
	// Node has the settings of the first network.
	Node *node.Node
	// Dirs are the networks' data folders, each with its own pods' records.
	Dirs []*DataDir

	access state.Access
	cache  func() []netconf.CachedAttachment
}

// DataDir is one data folder, with the node under the settings of a network that uses it.
type DataDir struct {
	Node  *node.Node
	Ports *hostport.Manager
}

// Wrapper returns the manager of the folder's wrapped plugins.
func (d *DataDir) Wrapper() delegate.Manager {
	return delegate.Manager{Node: d.Node, Ports: d.Ports, Stderr: io.Discard}
}

// Of returns the source of one data folder that is already open. It needs no Close.
func Of(n *node.Node, ports *hostport.Manager) *Source {
	return &Source{Node: n, Dirs: []*DataDir{{n, ports}}, cache: func() []netconf.CachedAttachment { return nil }}
}

// Open never fails: what it cannot read is for doctor to report.
func Open(options Options, access state.Access, log *logrus.Entry) *Source {
	s := &Source{Options: options, access: access}
	s.Layouts = layout.Find(options.Files(), options.ConfDir, options.BinDirs)
	s.Lists = layout.ListsOf(s.Layouts.All)
	var all []config.Settings
	for _, list := range s.Lists {
		for _, plugin := range list.Plugins {
			for _, p := range []netconf.Plugin{plugin, plugin.Inner()} {
				if p.MapsPorts() || p.Type == netconf.Wrapper {
					settings, _ := s.SettingsOf(p.Request)
					all = append(all, settings)
				}
			}
		}
	}
	s.cache = sync.OnceValue(func() []netconf.CachedAttachment { return netconf.ReadCache(s.Node.Host) })
	defaults, _ := s.SettingsOf(&config.Request{})
	for _, settings := range append(all, defaults) {
		if options.DataDir != "" {
			settings.DataDir = options.DataDir
		}
		s.openDataDir(settings, log)
	}
	s.Node = s.Dirs[0].Node
	for _, used := range s.Dirs[0].Ports.State.Others() {
		s.AddDataDir(used.Path())
	}
	return s
}

// AddDataDir adds a data folder that no conflist names, unless the options name the only one.
func (s *Source) AddDataDir(path string) {
	if settings := s.Node.Settings; s.DataDir == "" {
		settings.DataDir = path
		s.openDataDir(settings, s.Node.Log)
	}
}

func (s *Source) openDataDir(settings config.Settings, log *logrus.Entry) {
	if !slices.ContainsFunc(s.Dirs, func(dir *DataDir) bool { return dir.Node.Settings.DataDir == settings.DataDir }) {
		n, ports := plugin.Open(settings, s.access, log)
		s.Dirs = append(s.Dirs, &DataDir{n, ports})
	}
}

// SettingsOf returns a plugin's settings as they hold for this process. Even with
// an error they are usable.
func (s *Source) SettingsOf(request *config.Request) (config.Settings, error) {
	settings, bad := request.Settings()
	if s.HostRoot != "" || UnseenHostRoot(request) != "" {
		settings.HostRoot = s.HostRoot
	}
	settings, unsafe := config.CheckPaths(settings)
	return settings, errors.Join(bad, unsafe)
}

// UnseenHostRoot says so if a network's hostRoot is not there. That may be a typing
// mistake, or a path in the runtime's container, where this process need not be.
func UnseenHostRoot(request *config.Request) string {
	settings, _ := request.Settings()
	if _, absent := os.Stat(settings.HostRoot); settings.HostRoot == "" || absent == nil {
		return ""
	}
	return fmt.Sprintf("hostRoot %q does not exist here, and ADD fails unless it does where the runtime runs", settings.HostRoot)
}

// PlainIptables returns the iptables that a plugin finds on its own PATH.
func (s *Source) PlainIptables(ctx context.Context) (binary xtables.Verdict, found bool) {
	for _, v := range s.Node.Finder.Survey(ctx, xtables.IPv4) {
		if v.Namespace == s.Files() && filepath.Base(v.Path) == "iptables" {
			return v, true
		}
	}
	return xtables.Verdict{}, false
}

// Close releases the data folders, and then the sockets.
func (s *Source) Close() {
	for _, dir := range s.Dirs {
		dir.Ports.State.Close()
		dir.Node.Close()
	}
}
