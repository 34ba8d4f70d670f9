package netconf

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/containernetworking/cni/libcni"
)

// Use is a plugin, and the network that names it.
type Use struct {
	Plugin
	List List
}

// UsesOf finds the plugins that have one of the types, or that wrap one that has.
func UsesOf(lists []List, types ...string) (uses []Use) {
	for _, list := range lists {
		for _, p := range list.Plugins {
			if slices.Contains(types, p.Type) || slices.Contains(types, p.Inner().Type) {
				uses = append(uses, Use{p, list})
			}
		}
	}
	return uses
}

// Input returns what a runtime would send to the plugin. For a wrapper, it is what the wrapper's delegate would get.
func (u Use) Input(prevResult json.RawMessage, capabilityArgs map[string]any) (*libcni.PluginConfig, error) {
	runtimeConfig := maps.Clone(capabilityArgs)
	maps.DeleteFunc(runtimeConfig, func(capability string, _ any) bool { return !u.Capabilities[capability] })
	return libcni.InjectConf(&libcni.PluginConfig{Bytes: u.Inner().Request.Text}, map[string]any{
		"name": u.List.Name, "cniVersion": u.List.Version, "prevResult": prevResult, "runtimeConfig": runtimeConfig,
	})
}
