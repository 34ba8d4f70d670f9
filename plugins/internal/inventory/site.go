// Package inventory opens the node as its conflists describe it, for the operator's
// commands. Networks may differ in their settings, and each data folder holds
// its own pods' records.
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

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Options are the flags that every command has.
type Options struct {
	ConfDir string
	// DataDir, if set, is the only one that is looked at.
	DataDir string
	// HostRoot, if set, is the root below which all other paths are meant.
	HostRoot string
}

// Files is the place in which the paths of conflists and plugins hold.
func (o Options) Files() mountns.Namespace { return mountns.Root(o.HostRoot) }

// Site is the node with all its networks.
type Site struct {
	Options
	Lists []netconf.List
	// ListsErr is why the folder of conflists cannot be read.
	ListsErr error
	// Nodes has one for each data folder. The first has the settings of the first network.
	Nodes []*node.Node

	cache func() []netconf.CachedAttachment
}

// Open never fails: what it cannot read is for doctor to report.
func Open(options Options, access state.Access, log *logrus.Entry) *Site {
	s := &Site{Options: options}
	s.ListsErr = options.Files().Do(func() (err error) {
		s.Lists, err = netconf.Load(options.ConfDir)
		return err
	})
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
	s.cache = sync.OnceValue(func() []netconf.CachedAttachment { return netconf.ReadCache(s.Nodes[0].Host) })
	usual, _ := s.SettingsOf(&config.Request{})
	for _, settings := range append(all, usual) {
		if options.DataDir != "" {
			settings.DataDir = options.DataDir
		}
		if !slices.ContainsFunc(s.Nodes, func(n *node.Node) bool { return n.Settings.DataDir == settings.DataDir }) {
			s.Nodes = append(s.Nodes, node.Open(settings, access, log))
		}
	}
	return s
}

// SettingsOf returns a plugin's settings as they hold for this process. Even with
// an error they are usable.
func (s *Site) SettingsOf(request *config.Request) (config.Settings, error) {
	settings, bad := request.Settings()
	if s.HostRoot != "" || UnseenHostRoot(request) != "" {
		settings.HostRoot = s.HostRoot
	}
	settings, unsafe := node.Vet(settings)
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
func (s *Site) PlainIptables(ctx context.Context) (verdict xtables.Verdict, found bool) {
	for _, v := range s.Nodes[0].Finder.Survey(ctx, xtables.IPv4) {
		if v.Namespace == s.Files() && filepath.Base(v.Path) == "iptables" {
			return v, true
		}
	}
	return xtables.Verdict{}, false
}

// Close closes the nodes.
func (s *Site) Close() {
	for _, n := range s.Nodes {
		n.Close()
	}
}

// Survey reads the kernel and every data folder.
func (s *Site) Survey(ctx context.Context) *hostport.Survey {
	var managers []*hostport.Manager
	for _, n := range s.Nodes {
		managers = append(managers, n.Manager())
	}
	return hostport.Inspect(ctx, managers...)
}

// Wrappers returns the manager of wrapped plugins for each data folder.
func (s *Site) Wrappers() (managers []delegate.Manager) {
	for _, n := range s.Nodes {
		managers = append(managers, delegate.Manager{Node: n, Stderr: io.Discard})
	}
	return managers
}
