package netconf

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
)

// The plugin types that this project is about.
const (
	Stock   = "portmap"
	Shim    = "portmap-shim"
	Wrapper = "iptables-shim"
)

// multus starts the type of both its plugins, multus and multus-shim.
const multus = "multus"

// Plugin is one entry of a list.
type Plugin struct {
	*types.PluginConf
	// Keys are spelled as in the file.
	Keys    []string
	Request *config.Request
	// Wrapped is the delegate of a Wrapper; nil if it has none that can be read.
	Wrapped *Plugin
}

func newPlugin(conf *libcni.PluginConfig) Plugin {
	// libcni has read the text as an object, so neither decoding can fail.
	var members map[string]json.RawMessage
	_ = json.Unmarshal(conf.Bytes, &members)
	request, _ := config.Parse(conf.Bytes)
	p := Plugin{PluginConf: conf.Network, Keys: slices.Sorted(maps.Keys(members)), Request: request}
	if delegate, err := libcni.NetworkPluginConfFromBytes(request.Delegate); err == nil && p.Type == Wrapper {
		p.Wrapped = new(newPlugin(delegate))
	}
	return p
}

// MapsPorts reports whether the plugin is stock portmap or portmap-shim.
func (p Plugin) MapsPorts() bool { return p.Type == Stock || p.Type == Shim }

// Inner returns a wrapper's delegate, or else the plugin itself.
func (p Plugin) Inner() Plugin {
	if p.Wrapped != nil {
		return *p.Wrapped
	}
	return p
}
