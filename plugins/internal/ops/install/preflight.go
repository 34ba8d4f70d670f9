package install

import (
	"context"
	"errors"
	"path/filepath"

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
		stock = findStock(s.Layouts.BinDirs...)
		return nil
	})
	if stock == "" {
		return nil
	}
	for _, use := range netconf.UsesOf(s.Lists, netconf.Stock) {
		if err := whyWorse(ctx, s, stock, use); err != nil {
			failure := *cause.Of(err)
			failure.Summary = "nothing was changed, because " + use.List.Path + " would stop working: " + failure.Summary
			return &failure
		}
	}
	return nil
}

// findStock returns the first portmap in the folders that is not ours.
func findStock(dirs ...string) string {
	for _, dir := range dirs {
		if path, found := netconf.Find(netconf.Stock, []string{dir}); found && netconf.Identify(path) == "" {
			return path
		}
	}
	return ""
}

// whyWorse returns the error that portmap-shim would give in a network, unless stock fails there too.
func whyWorse(ctx context.Context, s *inventory.Source, stock string, use netconf.Use) error {
	request := use.Inner().Request
	settings, badSettings := s.SettingsOf(request)
	options, badOptions := request.Options()
	ctx, cancel := context.WithTimeout(ctx, settings.Timeout)
	defer cancel()
	if err := errors.Join(badSettings, badOptions); err != nil {
		if s.Files().Do(func() error { return tryWithoutPorts(ctx, stock, use) }) != nil {
			return nil
		}
		return err
	}

	n := node.Open(settings, s.Node.Log)
	defer n.Close()
	_, err := n.Ready(ctx, options)
	// A runtime starts no pod at all while STATUS fails, and stock's never does.
	if hasStatus, _ := version.GreaterThanOrEqualTo(use.List.Version, "1.1.0"); hasStatus || err == nil {
		return err
	}
	if plain, found := s.PlainIptables(ctx); !found || plain.Rejection != nil || cause.Is(err, cause.InvalidConfig) {
		return nil
	}
	return err
}

// tryWithoutPorts has stock judge a network's keys. With no mappings, its ADD changes nothing.
func tryWithoutPorts(ctx context.Context, stock string, use netconf.Use) error {
	conf, err := use.Input([]byte("{}"), nil)
	if err != nil {
		return err
	}
	args := &invoke.Args{
		Command: "ADD", ContainerID: "preflight", IfName: "eth0", NetNS: "/nonexistent", Path: filepath.Dir(stock),
	}
	return invoke.ExecPluginWithoutResult(ctx, stock, conf.Bytes, args, nil)
}
