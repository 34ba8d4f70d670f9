// Package node gathers the facts about this machine, and chooses a back end from them.
package node

import (
	"context"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// Node is this machine, under one network's settings, for one piece of work. It
// remembers what it has seen, so a later piece of work opens another.
type Node struct {
	Settings config.Settings
	Host     mountns.Namespace
	Log      *logrus.Entry
	Finder   *xtables.Finder

	Conn *netfilter.Conn

	mode xtables.Decision
	// warned is true once a faulty binary was logged.
	warned bool
}

// Open takes settings that have been through config.CheckPaths.
func Open(settings config.Settings, log *logrus.Entry) *Node {
	n := &Node{Settings: settings, Host: settings.Host(), Log: log, Conn: &netfilter.Conn{}}
	n.Finder = &xtables.Finder{Host: n.Host, Conn: n.Conn, Trace: n.trace, PassedOver: n.passedOver}
	n.shareIptables()
	return n
}

// Close releases the node's socket.
func (n *Node) Close() { n.Conn.Close() }

func (n *Node) trace(command xtables.Traced) {
	n.Log.WithFields(logrus.Fields{
		"command": strings.Join(command.Words, " "), "namespace": command.Namespace.String(),
		"exitStatus": command.Status, "took": command.Took.String(),
	}).Debug("ran a command")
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
	return iptables.Backend{Mode: mode, Finder: n.Finder, Conn: n.Conn}
}

// Nftables returns the native store.
func (n *Node) Nftables() nftables.Backend {
	return nftables.Backend{Conn: n.Conn, Program: nftables.Program{Host: n.Host}}
}

// Backends returns all the stores. Those that can do without a program come first.
func (n *Node) Backends() []hostport.Backend {
	return []hostport.Backend{n.Nftables(), n.Iptables(xtables.NFT), n.Iptables(xtables.Legacy)}
}
