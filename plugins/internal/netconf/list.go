// Package netconf finds, reads and edits a node's network configurations, and
// reads the runtime's cache of them.
//
// libcni does the reading, so a file means here what it means to a runtime.
// Edits are made in the text, because an encoder would change its other bytes.
package netconf

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
)

// Where runtimes look unless they are told otherwise.
const (
	DefaultConfDir = "/etc/cni/net.d"
	DefaultBinDir  = "/opt/cni/bin"
)

// List is one network's chain of plugins.
type List struct {
	Path, Name, Version string
	Plugins             []Plugin
	// Err is why a runtime cannot load the file.
	Err error
}

// Files lists the files in a folder that a runtime would load, in its order.
func Files(dir string) ([]string, error) {
	return libcni.ConfFiles(dir, []string{".conflist", ".conf", ".json"})
}

// Load reads every network in a folder.
func Load(dir string) (lists []List, err error) {
	paths, err := Files(dir)
	for _, path := range paths {
		list := newList(loadFile(path))
		list.Path = path
		lists = append(lists, list)
	}
	return lists, err
}

func loadFile(path string) (*libcni.NetworkConfigList, error) {
	text, err := os.ReadFile(path)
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
	if err != nil {
		return List{Err: describeTypeError(err)}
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
