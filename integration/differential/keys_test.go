package differential

import (
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// key is a part of a network's configuration, and what it means for traffic.
type key struct {
	json            string
	noSNAT, masqAll bool
	// excludes is true of the packets that a condition keeps from the network's pods.
	excludes func(sim.Packet) bool
}

// keyGroups returns the keys that suit a store. A network has one at most from each group.
func keyGroups(store testbed.Store) [][]key {
	toSecondV4 := func(p sim.Packet) bool { return p.To.Addr() == nodeSecondV4 }
	toSecondV6 := func(p sim.Packet) bool { return p.To.Addr() == nodeSecondV6 }
	fromClientV4 := func(p sim.Packet) bool { return p.From == sim.TheLAN && p.To.Addr().Is4() }
	notFromLANV6 := func(p sim.Packet) bool { return p.From != sim.TheLAN && p.To.Addr().Is6() }

	masquerading := []key{
		{json: `"snat": false`, noSNAT: true},
		{json: `"snat": false, "masqAll": true`, noSNAT: true},
		{json: `"snat": true, "masqAll": false`},
		{json: `"masqAll": true`, masqAll: true},
		{json: `"masqAll": true, "markMasqBit": 31`, masqAll: true},
		{json: `"markMasqBit": 0`},
	}
	everywhere := [][]key{
		{{json: `"dataDir": "/var/lib/cni/elsewhere"`}},
		{{json: `"timeout": "2m", "teardownTimeout": "1m"`}, {json: `"logFile": "/var/log/other.log", "logLevel": "debug"`}, {json: `"hostRoot": "/"`}},
	}
	if store == testbed.Nftables {
		return append(everywhere, masquerading, []key{
			{json: fmt.Sprintf(`"conditionsV4": ["ip", "daddr", "!=", "%s"]`, nodeSecondV4), excludes: toSecondV4},
			{json: fmt.Sprintf(`"conditionsV4": ["ip saddr != { %s, 198.51.100.0/24 }"]`, clientV4), excludes: fromClientV4},
			{json: `"conditionsV4": ["log"]`},
			{json: `"conditionsV4": []`},
		}, []key{
			{json: fmt.Sprintf(`"conditionsV6": ["ip6", "daddr", "!=", "%s"]`, nodeSecondV6), excludes: toSecondV6},
			{json: `"conditionsV6": ["iifname", "lan0"]`, excludes: notFromLANV6},
			{json: `"conditionsV6": ["counter"]`},
		})
	}
	return append(everywhere, slices.Concat(masquerading, []key{
		{json: `"externalSetMarkChain": "KUBE-MARK-MASQ"`},
		{json: `"externalSetMarkChain": "KUBE-MARK-MASQ", "masqAll": true`, masqAll: true},
		{json: `"externalSetMarkChain": "", "snat": false`, noSNAT: true},
	}), []key{
		{json: fmt.Sprintf(`"conditionsV4": ["!", "-d", "%s"]`, nodeSecondV4), excludes: toSecondV4},
		{json: fmt.Sprintf(`"conditionsV4": ["-4", "!", "-s", "%s"]`, clientV4), excludes: fromClientV4},
		{json: `"conditionsV4": ["-m", "recent", "--set", "--name", "seen"]`},
		{json: `"conditionsV4": []`},
	}, []key{
		{json: fmt.Sprintf(`"conditionsV6": ["!", "-d", "%s"]`, nodeSecondV6), excludes: toSecondV6},
		{json: `"conditionsV6": ["-i", "lan0"]`, excludes: notFromLANV6},
		{json: `"conditionsV6": ["-6"]`},
	}, []key{
		{json: `"backend": "iptables"`},
		{json: fmt.Sprintf(`"iptablesMode": %q`, store[len("iptables-"):])},
	})
}

// network is a conflist's entry for the plugin.
type network struct {
	name, cniVersion string
	keys             []key
}

func (n network) snat() bool {
	return !slices.ContainsFunc(n.keys, func(k key) bool { return k.noSNAT })
}

func (n network) masqAll() bool {
	return slices.ContainsFunc(n.keys, func(k key) bool { return k.masqAll })
}

func (n network) admits(p sim.Packet) bool {
	return !slices.ContainsFunc(n.keys, func(k key) bool { return k.excludes != nil && k.excludes(p) })
}

// request is the network as a runtime sends it.
func (n network) request() sim.Network {
	request := sim.Network{Name: n.name, Version: n.cniVersion}
	for _, k := range n.keys {
		request = request.With(k.json)
	}
	return request
}
