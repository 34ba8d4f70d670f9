package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// IsUpToDate reports whether Install would change nothing. It takes no lock.
func IsUpToDate(ctx context.Context, source *inventory.Source, options Options) bool {
	upToDate := true
	target := Target{Source: source, DryRun: true, Report: func(action Action) {
		upToDate = upToDate && (action.Kind == Note || action.Kind == Keep)
	}}
	return apply(ctx, target, options) == nil && upToDate
}

// ErrStock is in the error of a node on which stock portmap would map a new pod's ports.
var ErrStock = errors.New("stock portmap maps the ports")

// CheckProtected returns an error unless new pods' ports go through our plugins. The newest pod of each network is
// the best evidence of that, because a runtime may have conflists and plugins that no settings tell of.
func CheckProtected(source *inventory.Source, inv *inventory.Inventory) error {
	hasOurPod, stocks := newestPods(source, inv)
	return source.Files().Do(func() error {
		n := source.Layouts
		installed := installTime(n.BinDirs)
		for _, a := range stocks {
			if startTime(a).After(installed) {
				return fmt.Errorf("%w of %s, the newest in the network %s", ErrStock, a.Owner, a.ID.Network)
			}
		}
		inUse := hasOurPod
		for _, l := range n.All {
			for _, name := range mappersOf(n, l) {
				dirs := foldersThatCount(n, l, hasOurPod)
				if stock := findStock(dirs...); name == netconf.Stock && stock != "" {
					return fmt.Errorf("%w, as %s", ErrStock, stock)
				}
				if path, _ := netconf.Find(name, dirs); netconf.Identify(path) == "" {
					return fmt.Errorf("a network of %s names %s, and that does not lead to our plugin", l.ConfDir, name)
				}
				inUse = true
			}
		}
		if !inUse {
			return errors.New("no network maps host ports")
		}
		return nil
	})
}

// newestPods looks at the newest running pod with host ports of each network. It reports
// whether we added any of them, and returns those that stock added.
func newestPods(source *inventory.Source, inv *inventory.Inventory) (hasOurs bool, stocks []*inventory.AttachmentState) {
	seen := map[string]bool{}
	for _, a := range slices.Backward(inv.Attachments) {
		if a.Record == nil || a.Liveness.Life == pod.Dead || seen[a.ID.Network] {
			continue
		}
		seen[a.ID.Network] = true
		// A record that was made from the runtime's cache has that file's time, also once repair has saved it.
		if a.Record.Time.Equal(netconf.CachedAt(source.Node.Host, a.ID)) && !source.Wrapper().Added(a.ID, netconf.Stock) {
			stocks = append(stocks, a)
		} else {
			hasOurs = true
		}
	}
	return hasOurs, stocks
}

// startTime is before the pod's ADD began, which may have been just before an install that it outlasted.
func startTime(a *inventory.AttachmentState) time.Time {
	if netns, err := os.Stat(a.Record.Netns.Netns); err == nil && netns.ModTime().Before(a.Record.Time) {
		return netns.ModTime()
	}
	return a.Record.Time
}

// installTime is when the name portmap was last taken.
func installTime(dirs []string) (latest time.Time) {
	for _, dir := range dirs {
		for _, name := range []string{netconf.Stock, netconf.Shim} {
			path := filepath.Join(dir, name)
			if info, err := os.Lstat(path); err == nil && info.ModTime().After(latest) && netconf.Identify(path) != "" {
				latest = info.ModTime()
			}
		}
	}
	return latest
}

// mappersOf returns the types through which a layout's networks map ports.
func mappersOf(n layout.Node, l layout.Layout) (types []string) {
	if slices.ContainsFunc(n.Runtimes, func(r layout.Runtime) bool { return r.Name == layout.Nomad }) {
		types = []string{netconf.Stock}
	}
	for _, use := range netconf.UsesOf(l.Lists, netconf.Stock, netconf.Shim) {
		types = append(types, use.Type)
	}
	return types
}

// foldersThatCount are those from which a layout's runtime may take portmap. Once a pod of ours has
// shown that it takes an installed one, the others no longer do.
func foldersThatCount(n layout.Node, l layout.Layout, hasOurPod bool) []string {
	installs := n.Installs()
	switch {
	case installs == nil:
		return l.BinDirs
	case hasOurPod:
		return installs
	}
	return slices.Concat(installs, l.NamedBinDirs(), slices.DeleteFunc(slices.Clone(l.BinDirs), isReadOnly))
}
