// Package inventory finds the node for a command, and shows the reconciler's plan as rows with names. It changes nothing.
package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Options are the flags that every command has.
type Options struct {
	// ConfDir and BinDirs are found on the node if they are empty.
	ConfDir string
	BinDirs []string
	// DataDir is a data folder that neither a conflist nor a call since the boot has named.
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
	Node  *node.Node
	Ports *reconcile.Reconciler
}

// Wrapper returns the manager of the wrapped plugins.
func (s *Source) Wrapper() delegate.Manager {
	return delegate.Manager{Node: s.Node, Ports: s.Ports, Stderr: io.Discard}
}

// Open never fails: what it cannot read is for doctor to report.
func Open(options Options, access state.Access, log *logrus.Entry) *Source {
	s := &Source{Options: options}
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
	defaults, _ := s.SettingsOf(&config.Request{})
	first := append(all, defaults)[0]
	first.DataDir = cmp.Or(options.DataDir, first.DataDir)
	s.Ports = plugin.Open(first, access, log)
	s.Node = s.Ports.Node
	for _, settings := range all {
		s.Ports.State.AddFolder(settings.DataDir)
	}
	return s
}

// OpenReadOnly sees the node's binaries and conflists as they are now. Warnings go to stderr.
func (o Options) OpenReadOnly(stderr io.Writer) *Source {
	return Open(o, state.ReadOnly, logging.New(stderr))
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
	return fmt.Sprintf("hostRoot %q does not exist here, and ADD fails unless it does where the runtime runs",
		settings.HostRoot)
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
	s.Ports.State.Close()
	s.Node.Close()
}
