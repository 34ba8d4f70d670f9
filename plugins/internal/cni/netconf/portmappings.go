package netconf

import (
	"slices"
	"strings"
)

const (
	portMappings  = "portMappings"
	addCapability = `add "capabilities": {"portMappings": true} beside its "type"`
)

// MapsPorts reports whether the list has stock portmap or portmap-shim, wrapped or not.
func (l List) MapsPorts() bool { return UsesOf([]List{l}, Stock, Shim) != nil }

// PortMappingsProblem says why a pod's host ports would reach no plugin of the
// list that maps them. Both results are empty if they would.
func (l List) PortMappingsProblem() (problem, remedy string) {
	const lacks = " lacks the portMappings capability, so the runtime gives it no ports"
	for _, p := range l.Plugins {
		// A wrapper's capabilities count, and its delegate's do not. Multus passes ports on to other networks.
		if !p.Capabilities[portMappings] && (p.Inner().MapsPorts() || strings.HasPrefix(p.Inner().Type, multus)) {
			return p.Type + lacks, addCapability
		}
	}
	switch {
	case !slices.ContainsFunc(l.Plugins, func(p Plugin) bool { return p.Capabilities[portMappings] }):
		return "no plugin has the portMappings capability, so host ports are ignored",
			"add portmap-shim to the end of the chain"
	case l.Multus != nil && !l.Multus.Capabilities[portMappings]:
		return l.Multus.Type + lacks, addCapability
	}
	return "", ""
}
