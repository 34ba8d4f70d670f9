// Package chained knows the rules that the reference plugins beside portmap write
// for a pod: those of bridge and ptp for "ipMasq", and those of firewall. It writes
// them again, so that the plugin's own DEL finds them.
//
// The plugins' own code does not serve. It runs whichever iptables is on the PATH,
// several times for each pod, and firewall's cannot be imported.
package chained

import (
	"encoding/json"
	"net/netip"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Firewall is the plugin whose rules go by the pod's addresses, and not by its name.
const Firewall = "firewall"

// Rules are what one plugin wrote for one attachment. The wrapper keeps them in its record.
type Rules struct {
	ID     hostport.ID `json:"-"`
	Plugin string      `json:"-"`
	// Wrapped is true if iptables-shim chose the plugin's iptables, and Mode is then its "iptablesMode".
	Wrapped bool         `json:"wrapped,omitempty"`
	Mode    xtables.Mode `json:"iptablesMode,omitempty"`

	Addresses []netip.Prefix `json:"addresses"`
	Bridge    string         `json:"bridge,omitempty"`
	Keys      Keys           `json:"keys"`

	// isolationOnly is true if firewalld does the rest of firewall's work.
	isolationOnly bool
}

// Keys are those of the plugins' own that shape their rules. A back end is empty if the plugin chooses.
type Keys struct {
	IPMasq        bool            `json:"ipMasq,omitempty"`
	IPMasqBackend hostport.Engine `json:"ipMasqBackend,omitempty"`
	Backend       string          `json:"backend,omitempty"`
	AdminChain    string          `json:"iptablesAdminChainName,omitempty"`
	IngressPolicy string          `json:"ingressPolicy,omitempty"`
	Zone          string          `json:"firewalldZone,omitempty"`
}

// KeysIn reads a plugin's request.
func KeysIn(request []byte) (keys Keys) {
	_ = json.Unmarshal(request, &keys) // the plugin validates its own keys
	return keys
}

// Knows reports whether this package knows all the rules of a plugin.
func Knows(plugin string) bool { return plugin == Firewall || plugin == "bridge" || plugin == "ptp" }

// WritesNoRules reports whether a plugin is known to leave netfilter alone under a request.
func WritesNoRules(plugin string, request []byte) bool {
	return Knows(plugin) && plugin != Firewall && !KeysIn(request).IPMasq
}

// RunsIptables reports whether a plugin is a reference plugin whose ADD may run the iptables on its PATH.
func RunsIptables(plugin string, request []byte) bool {
	keys := KeysIn(request)
	if plugin == Firewall || plugin == netconf.Stock {
		return keys.Backend == "" || keys.Backend == "iptables" || keys.isolates()
	}
	return Knows(plugin) && keys.IPMasq && keys.IPMasqBackend != hostport.EngineNftables
}

func (k Keys) isolates() bool {
	return k.IngressPolicy == "same-bridge" || k.IngressPolicy == "isolated"
}

// NewRules returns what a plugin writes for a request and the ADD's result; nil if nothing is known of that.
func NewRules(plugin string, request []byte, result config.Result) *Rules {
	r := &Rules{Plugin: plugin, Addresses: result.Addresses(""), Keys: KeysIn(request)}
	if len(r.Addresses) == 0 || !Knows(plugin) || WritesNoRules(plugin, request) {
		return nil
	}
	if len(result.Interfaces) > 0 {
		r.Bridge = result.Interfaces[0].Name
	}
	return r
}

// Of returns the rules from a wrapper's record, with the names that are in its key.
func (r Rules) Of(key hostport.ID) Rules {
	r.Plugin, key.Delegate = key.Delegate, ""
	r.ID = key
	return r
}

// RulesOf goes by the conflist that the attachment's ADD used.
func RulesOf(cached netconf.CachedAttachment) (all []Rules) {
	for _, p := range cached.List.Plugins {
		if r := NewRules(p.Inner().Type, p.Inner().Request.Text, cached.Result); r != nil {
			settings, _ := p.Request.Settings()
			r.ID, r.Wrapped, r.Mode = cached.ID(), p.Wrapped != nil, settings.Mode
			all = append(all, *r)
		}
	}
	return all
}

func (r Rules) String() string {
	if r.Plugin == Firewall {
		return "the rules of firewall"
	}
	return "the ipMasq rules of " + r.Plugin
}
