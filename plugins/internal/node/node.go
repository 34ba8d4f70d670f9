// Package node gathers the facts about this machine, chooses a back end from
// them, and wires the parts that the plugins and the commands work with.
package node

import (
	"context"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Node is this machine, under one network's settings, for one piece of work. It
// remembers what it has seen, so a later piece of work opens another.
type Node struct {
	Settings config.Settings
	Host     mountns.Namespace
	Log      *logrus.Entry
	State    *state.Store
	Finder   *xtables.Finder

	conn netfilter.Conn
	mode xtables.Decision
	// warned is true once a faulty binary was logged.
	warned bool
}

// HostOf returns the host that the settings mean.
func HostOf(settings config.Settings) mountns.Namespace {
	if settings.HostRoot != "" {
		return mountns.Root(settings.HostRoot)
	}
	return mountns.Host()
}

// Open takes settings that have been through Vet. With ReadOnly access every
// binary is probed anew, and nothing is written.
func Open(settings config.Settings, access state.Access, log *logrus.Entry) *Node {
	n := &Node{Settings: settings, Host: HostOf(settings), Log: log}
	n.State = state.Open(n.Host, settings.DataDir, access, log)
	n.Finder = &xtables.Finder{Host: n.Host, Trace: n.trace}
	if access == state.ReadWrite {
		n.Finder.Cache, n.Finder.PassedOver = n.State.Scratch(), n.passedOver
	}
	return n
}

// LogToFile makes the node's log go to the settings' file too.
func (n *Node) LogToFile() { logging.AddFile(n.Log, n.Host, n.Settings.LogFile, n.Settings.LogLevel) }

// Close releases the node's files, locks and socket.
func (n *Node) Close() {
	n.State.Close()
	n.conn.Close()
}

func (n *Node) trace(command xtables.Traced) {
	if n.Log.Logger.IsLevelEnabled(logrus.DebugLevel) {
		n.Log.WithFields(logrus.Fields{
			"command": strings.Join(command.Words, " "), "namespace": command.Namespace.String(),
			"exitStatus": command.Status, "took": command.Took.String(),
		}).Debug("ran a command")
	}
}

// passedOver warns of the first faulty binary. The rest mostly share its fault.
func (n *Node) passedOver(fault *cause.Error) {
	// A copy of iptables-shim refuses to be searched, as it should.
	if !n.warned && !strings.HasPrefix(fault.Evidence.Stderr, "iptables-shim:") {
		n.warned = true
		logging.Failure(n.Log, fault).Warn("an iptables is unusable, so another stands in")
	}
}

// Mode returns the mode of the node's iptables.
func (n *Node) Mode(ctx context.Context) xtables.Decision {
	switch {
	case n.Settings.Mode != "":
		return xtables.Decision{Mode: n.Settings.Mode, Reason: `"iptablesMode" says so`}
	case n.mode.Mode == "":
		n.mode = n.Finder.Mode(ctx)
	}
	return n.mode
}

// Iptables returns the store of a mode.
func (n *Node) Iptables(mode xtables.Mode) iptables.Backend {
	return iptables.Backend{Mode: mode, Finder: n.Finder, Conn: &n.conn}
}

// Nftables returns the native store.
func (n *Node) Nftables() nftables.Backend {
	return nftables.Backend{Conn: &n.conn, Program: nftables.Program{Host: n.Host}}
}

// Manager returns the manager of the node's host ports.
func (n *Node) Manager() *hostport.Manager {
	m := &hostport.Manager{
		Backends: []hostport.Backend{n.Nftables(), n.Iptables(xtables.NFT), n.Iptables(xtables.Legacy)},
		State:    n.State, Conn: &n.conn, Host: n.Host, Log: n.Log,
	}
	m.Choose = n.chooser()
	return m
}
