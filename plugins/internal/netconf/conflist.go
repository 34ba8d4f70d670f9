// Package netconf reads a node's network configurations as libcni does.
//
// It does not import libcni, which brings an HTTP client and a tracer into the
// binary and so adds 8% to every ADD. A test holds the two to the same reading.
package netconf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
)

// Where runtimes look unless they are told otherwise.
const (
	DefaultConfDir = "/etc/cni/net.d"
	DefaultBinDir  = "/opt/cni/bin"
)

// The plugin types that this project is about.
const (
	Stock   = "portmap"
	Shim    = "portmap-shim"
	Wrapper = "iptables-shim"
)

// List is one network.
type List struct {
	Path, Name, Version string
	Plugins             []Plugin
	// Err is why a runtime cannot load the file.
	Err error
}

// Plugin is one link of a chain.
type Plugin struct {
	Type         string
	Capabilities map[string]bool
	IPAM         struct{ Type string }

	// Keys are as they were typed.
	Keys    []string        `json:"-"`
	Request *config.Request `json:"-"`
	// Wrapped is the delegate of a Wrapper; nil if it has none that can be read.
	Wrapped *Plugin `json:"-"`
}

// MapsPorts reports whether the plugin is stock portmap or portmap-shim.
func (p Plugin) MapsPorts() bool { return p.Type == Stock || p.Type == Shim }

// Inner is the delegate of a wrapper that has one, and else the plugin itself.
func (p Plugin) Inner() Plugin {
	if p.Wrapped != nil {
		return *p.Wrapped
	}
	return p
}

// Files lists the files in a folder that a runtime would load, in its order.
func Files(dir string) ([]string, error) { return filesIn(dir, ".conflist", ".conf", ".json") }

func filesIn(dir string, extensions ...string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	if os.IsNotExist(err) {
		return nil, nil
	}
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains(extensions, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

// Load reads every network in a folder.
func Load(dir string) (lists []List, err error) {
	paths, err := Files(dir)
	for _, path := range paths {
		list := List{Path: path}
		list.Err = list.read()
		lists = append(lists, list)
	}
	return lists, err
}

func (l *List) read() error {
	text, err := os.ReadFile(l.Path)
	if err != nil {
		return err
	}
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(text, &keys); err != nil {
		return Locate(text, err)
	}
	if filepath.Ext(l.Path) != ".conflist" {
		plugin, err := parsePlugin(text)
		if err == nil {
			l.Name, _ = plugin.Request.Network()
			l.Version, _ = plugin.Request.Version()
			l.Plugins = []Plugin{plugin}
		}
		return err
	}

	// A list's own keys, unlike a plugin's, must have the right letter case.
	var inline []json.RawMessage
	var versions []string
	var inlineOnly bool
	err = errors.Join(get(keys, "name", &l.Name), get(keys, "cniVersion", &l.Version), get(keys, "cniVersions", &versions),
		get(keys, "plugins", &inline), get(keys, "loadOnlyInlinedPlugins", &inlineOnly))
	if err != nil || l.Name == "" {
		return cmp.Or(err, errors.New(`it has no "name"`))
	}
	for _, known := range version.All.SupportedVersions() {
		if slices.Contains(versions, known) || versions != nil && known == l.Version {
			versions, l.Version = append(versions, l.Version), known
		}
	}
	l.Version = cmp.Or(l.Version, "0.1.0")
	return l.readPlugins(inline, inlineOnly)
}

func (l *List) readPlugins(texts []json.RawMessage, inlineOnly bool) error {
	if !inlineOnly {
		paths, _ := filesIn(filepath.Join(filepath.Dir(l.Path), l.Name), ".conf")
		for _, path := range paths {
			text, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			texts = append(texts, text)
		}
	}
	for i, text := range texts {
		plugin, err := parsePlugin(text)
		if err != nil {
			l.Plugins = nil
			return fmt.Errorf("plugin %d: %w", i+1, err)
		}
		l.Plugins = append(l.Plugins, plugin)
	}
	if len(texts) == 0 {
		return errors.New(`it has no "plugins"`)
	}
	return nil
}

func get[T string | bool | []string | []json.RawMessage](keys map[string]json.RawMessage, key string, into *T) error {
	if text, given := keys[key]; given && json.Unmarshal(text, into) != nil {
		return fmt.Errorf("%q has the wrong type", key)
	}
	return nil
}

func parsePlugin(text []byte) (p Plugin, err error) {
	var keys map[string]json.RawMessage
	if err := cmp.Or(json.Unmarshal(text, &keys), json.Unmarshal(text, &p)); err != nil {
		if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return p, fmt.Errorf("%s must not be a JSON %s", cmp.Or(mistyped.Field, "it"), mistyped.Value)
		}
		return p, err
	}
	if p.Type == "" {
		return p, errors.New(`it has no "type"`)
	}
	p.Keys = slices.Sorted(maps.Keys(keys))
	p.Request, err = config.Parse(text)
	if p.Type == Wrapper {
		if wrapped, err := parsePlugin(p.Request.Delegate); err == nil {
			p.Wrapped = &wrapped
		}
	}
	return p, err
}

// RunsIptables reports whether the plugin is a reference one that runs the iptables on its PATH.
func (p Plugin) RunsIptables() bool {
	var keys struct {
		Backend, IPMasqBackend string
		IPMasq                 bool
	}
	_ = json.Unmarshal(p.Request.Text, &keys) // the plugin is the judge of its own keys
	switch p.Type {
	case Stock, "firewall":
		return keys.Backend == "" || keys.Backend == "iptables"
	case "bridge", "ptp":
		return keys.IPMasq && keys.IPMasqBackend != "nftables"
	}
	return false
}
