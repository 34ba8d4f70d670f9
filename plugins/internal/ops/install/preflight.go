package install

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkNetworks refuses to replace stock portmap if a network that works under it would stop working.
func checkNetworks(ctx context.Context, s *inventory.Source) error {
	var stock string
	_ = s.Files().Do(func() error { // the layouts were found there
		stock = findStock(s.Layouts.BinDirs)
		return nil
	})
	for _, list := range s.Lists {
		for _, plugin := range list.Plugins {
			if plugin.Inner().Type != netconf.Stock || stock == "" {
				continue
			}
			if err := whyWorse(ctx, s, stock, list, plugin.Inner()); err != nil {
				failure := *cause.Of(err)
				failure.Summary = "nothing was changed, because " + list.Path + " would stop working: " + failure.Summary
				return &failure
			}
		}
	}
	return nil
}

// findStock returns the first portmap in the folders that is not ours.
func findStock(dirs []string) string {
	for _, dir := range dirs {
		path := filepath.Join(dir, netconf.Stock)
		if _, err := os.Stat(path); err == nil && netconf.Identify(path) == "" {
			return path
		}
	}
	return ""
}

// whyWorse returns the error that portmap-shim would give in a network, unless stock fails there too.
func whyWorse(ctx context.Context, s *inventory.Source, stock string, list netconf.List, plugin netconf.Plugin) error {
	settings, badSettings := s.SettingsOf(plugin.Request)
	options, badOptions := plugin.Request.Options()
	ctx, cancel := context.WithTimeout(ctx, settings.Timeout)
	defer cancel()
	if err := errors.Join(badSettings, badOptions); err != nil {
		if s.Files().Do(func() error { return tryWithoutPorts(ctx, stock, list, plugin) }) != nil {
			return nil
		}
		return err
	}

	n := node.Open(settings, s.Node.Log)
	defer n.Close()
	_, err := n.Ready(ctx, options)
	// A runtime starts no pod at all while STATUS fails, and stock's never does.
	if hasStatus, _ := version.GreaterThanOrEqualTo(list.Version, "1.1.0"); hasStatus || err == nil {
		return err
	}
	if plain, found := s.PlainIptables(ctx); !found || plain.Rejection != nil || cause.Is(err, cause.InvalidConfig) {
		return nil
	}
	return err
}

// tryWithoutPorts has stock judge a network's keys. With no mappings, its ADD changes nothing.
func tryWithoutPorts(ctx context.Context, stock string, list netconf.List, plugin netconf.Plugin) error {
	conf, err := libcni.InjectConf(&libcni.PluginConfig{Bytes: plugin.Request.Text}, map[string]any{
		"name": list.Name, "cniVersion": list.Version, "prevResult": struct{}{}, "runtimeConfig": struct{}{},
	})
	if err != nil {
		return err
	}
	args := &invoke.Args{Command: "ADD", ContainerID: "preflight", IfName: "eth0", NetNS: "/nonexistent", Path: filepath.Dir(stock)}
	return invoke.ExecPluginWithoutResult(ctx, stock, conf.Bytes, args, nil)
}
