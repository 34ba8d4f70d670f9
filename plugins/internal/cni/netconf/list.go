// Package netconf finds and reads a node's network configurations and plugins, and the runtime's cache.
// It also takes our plugins out of a configuration.
//
// libcni does the reading, so a file means here what it means to a runtime.
// Edits are made in the text, because an encoder would change its other bytes.
package netconf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
)

// DefaultBinDir is where runtimes look for plugins unless they are told otherwise.
const DefaultBinDir = "/opt/cni/bin"

// List is one network's chain of plugins.
type List struct {
	Path, Name, Version string
	Plugins             []Plugin
	// Err is why a runtime cannot load the file.
	Err error
	// Multus is the plugin that has this network among its delegates, if any.
	Multus *Plugin
}

// Load reads every network in a folder. Those that Multus has inline follow its own.
func Load(dir string) (lists []List, err error) {
	paths, err := Files(dir)
	for _, path := range paths {
		list := newList(loadFile(path))
		list.Path = path
		lists = append(lists, list.WithDelegates()...)
	}
	return lists, err
}

func loadFile(path string) (*libcni.NetworkConfigList, error) {
	text, err := ReadFile(path)
	if err = cmp.Or(err, checkSyntax(text)); err != nil {
		return nil, err
	}
	if filepath.Ext(path) == ".conflist" {
		return libcni.NetworkConfFromFile(path)
	}
	return singlePluginList(text)
}

func singlePluginList(text []byte) (*libcni.NetworkConfigList, error) {
	conf, err := libcni.NetworkPluginConfFromBytes(text)
	if err != nil {
		return nil, err
	}
	return libcni.ConfListFromConf(conf) //nolint:staticcheck // runtimes still load such files, and in this way
}

func newList(conf *libcni.NetworkConfigList, err error) List {
	// Name the key, where the decoder would name a Go type.
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && mistyped.Field != "" {
		err = fmt.Errorf("a plugin's %q has a JSON %s, which is the wrong type", mistyped.Field, mistyped.Value)
	}
	if err != nil {
		return List{Err: err}
	}
	list := List{Name: conf.Name, Version: cmp.Or(conf.CNIVersion, "0.1.0")}
	for _, plugin := range conf.Plugins {
		list.Plugins = append(list.Plugins, newPlugin(plugin))
	}
	return list
}

// parseList reads text that may hold a list or a single plugin.
func parseList(text []byte) List {
	if conf, err := libcni.NetworkConfFromBytes(text); err == nil && len(conf.Plugins) > 0 {
		return newList(conf, nil)
	}
	return newList(singlePluginList(text))
}

// WithDelegates returns the list, and then the networks that its Multus plugin has inline.
func (l List) WithDelegates() []List {
	lists := []List{l}
	for _, p := range l.Plugins {
		for _, text := range delegatesOf(rootSpan(p.Inner().Request.Text)) {
			delegate := parseList(text.raw)
			delegate.Path, delegate.Multus = l.Path, &p
			lists = append(lists, delegate.WithDelegates()...)
		}
	}
	return lists
}
