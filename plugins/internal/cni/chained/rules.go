// Package chained knows the rules that the reference plugins beside portmap write
// for a pod: those of bridge and ptp for "ipMasq", and those of firewall. It writes
// them again, so that the plugin's own DEL finds them.
//
// The plugins' own code does not serve. It runs whichever iptables is on the PATH,
// several times for each pod, and firewall's cannot be imported.
package chained

import (
	"cmp"
	"encoding/json"
	"net/netip"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const firewall = "firewall"

// Rules are what one plugin wrote for one attachment.
type Rules struct {
	ID     hostport.ID
	Plugin string
	// Wrapped is true under iptables-shim, and Mode is then its "iptablesMode".
	Wrapped bool
	Mode    xtables.Mode

	addresses []netip.Prefix
	// backend is empty if the plugin chooses.
	backend                                 string
	adminChain, ingressPolicy, bridge, zone string
	// isolationOnly is true if firewalld does the rest of firewall's work.
	isolationOnly bool
}

// RulesOf goes by the conflist that the attachment's ADD used.
func RulesOf(cached netconf.CachedAttachment) (all []Rules) {
	for _, outer := range cached.List.Plugins {
		p := outer.Inner()
		var keys struct {
			IPMasq                                                                       bool
			IPMasqBackend, Backend, IptablesAdminChainName, IngressPolicy, FirewalldZone string
		}
		_ = json.Unmarshal(p.Request.Text, &keys) // the plugin has accepted them
		r := Rules{
			ID:     hostport.ID{Network: cached.Network, Container: cached.Container, Interface: cached.Interface},
			Plugin: p.Type, Wrapped: outer.Wrapped != nil, addresses: cached.Addresses,
		}
		if r.Wrapped {
			settings, _ := outer.Request.Settings()
			r.Mode = settings.Mode
		}
		switch {
		case len(r.addresses) == 0:
		case p.Type == firewall:
			r.backend, r.adminChain, r.ingressPolicy = keys.Backend, cmp.Or(keys.IptablesAdminChainName, "CNI-ADMIN"), keys.IngressPolicy
			r.zone = keys.FirewalldZone
			if len(cached.Result.Interfaces) > 0 {
				r.bridge = cached.Result.Interfaces[0].Name
			}
			all = append(all, r)
		case keys.IPMasq && (p.Type == "bridge" || p.Type == "ptp"):
			r.backend = keys.IPMasqBackend
			all = append(all, r)
		}
	}
	return all
}

func (r Rules) String() string {
	if r.Plugin == firewall {
		return "the rules of firewall"
	}
	return "the ipMasq rules of " + r.Plugin
}
