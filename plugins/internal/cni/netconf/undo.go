package netconf

import (
	"slices"
	"strings"
)

// ChangeKind is a way in which a conflist names one of our plugins.
type ChangeKind string

// The kinds.
const (
	// Retype is the type portmap-shim in place of portmap.
	Retype ChangeKind = "retype"
	// Wrap is a plugin as the delegate of iptables-shim.
	Wrap ChangeKind = "wrap"
)

// Change is one change to one plugin, as made by hand or by the install of an earlier release.
type Change struct {
	Kind ChangeKind `json:"kind"`
	// Type is the plugin's without any change.
	Type string `json:"type"`
}

// wrapperKeys are those of a wrapper that a runtime reads, or that iptables-shim reads under the plugin's own name.
var wrapperKeys = []string{
	"cniVersion", "name", "capabilities",
	"iptablesMode", "hostRoot", "timeout", "teardownTimeout", "dataDir", "logFile", "logLevel",
}

// Undo takes the wanted changes out of a list of plugins, or of a single plugin, and alters no other byte.
// It tells wanted the name of each change's network, which may be one that Multus has inline.
func Undo(text []byte, wanted func(network string, change Change) bool) ([]byte, error) {
	if err := checkSyntax(text); err != nil {
		return text, err
	}
	return undoIn(text, wanted), nil
}

func undoIn(network []byte, wanted func(string, Change) bool) []byte {
	root := rootSpan(network)
	plugins := root.member("plugins").children('[')
	if plugins == nil {
		plugins = []span{root}
	}
	// From the end, so that the places of the others stay valid.
	for _, plugin := range slices.Backward(plugins) {
		network = plugin.replacedIn(network, undoInPlugin(plugin.raw, root.member("name").text(), wanted))
	}
	return network
}

func undoInPlugin(plugin []byte, network string, wanted func(string, Change) bool) []byte {
	root := rootSpan(plugin)
	name, delegate := root.member("type"), root.member("delegate")
	switch wrapped := strings.Replace(delegate.member("type").text(), Shim, Stock, 1); {
	case name.text() == Shim && wanted(network, Change{Retype, Stock}):
		return name.replacedIn(plugin, []byte(`"`+Stock+`"`))
	case name.text() == Wrapper && wrapped != "":
		inner := undoInPlugin(delegate.raw, network, wanted)
		if !wanted(network, Change{Wrap, wrapped}) {
			return delegate.replacedIn(plugin, inner)
		}
		for _, key := range wrapperKeys {
			inner = withMember(inner, key, root.member(key).compact())
		}
		return inner
	}
	for _, inline := range slices.Backward(delegatesOf(root)) {
		plugin = inline.replacedIn(plugin, undoIn(inline.raw, wanted))
	}
	return plugin
}

// delegatesOf returns the networks that a Multus plugin has inline. Other plugins have none.
func delegatesOf(plugin span) []span {
	if !strings.HasPrefix(plugin.member("type").text(), multus) {
		return nil
	}
	return plugin.member("delegates").children('[')
}
