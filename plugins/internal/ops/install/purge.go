package install

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// ourTypes are the plugin types that lead to our binaries.
func (d *binDir) ourTypes() []string {
	ours := []string{netconf.Wrapper, netconf.Shim}
	if !d.hasStock && netconf.IsShim(d.plugin(netconf.Stock)) {
		return slices.Insert(ours, 0, netconf.Stock)
	}
	return ours
}

func (d *binDir) presentBinaries() []string {
	return slices.DeleteFunc(d.ourTypes(), func(name string) bool { return isAbsent(d.plugin(name)) })
}

func (r *run) keepBinaries() error {
	return r.Source.Files().Do(func() error {
		for _, d := range r.binDirs {
			if len(d.presentBinaries()) > 0 {
				r.Report(Action{Kind: Keep, Path: d.path, Detail: "a runtime may call our binaries for the DEL of an older pod; --purge removes them once none needs them"})
			}
		}
		return nil
	})
}

// purgeUnlessNeeded removes the binaries, or says what still needs them.
func (r *run) purgeUnlessNeeded(inv *inventory.Inventory, files []confFile) error {
	pods, cache := append(r.podsWithRecords(inv), r.wrappedPods(inv)...), netconf.ReadCache(r.Source.Node.Host)
	return r.Source.Files().Do(func() error {
		for _, d := range r.binDirs {
			ours := d.ourTypes()
			needs := slices.Concat(pods, cachedPods(cache, ours))
			for _, file := range files {
				if slices.ContainsFunc(ours, file.names) {
					needs = append(needs, file.path+" names one of them")
				}
			}
			switch binaries := d.presentBinaries(); {
			case len(needs) == 0 && !r.failed:
				d.purge(binaries)
			case len(needs) > 0 && len(binaries) > 0:
				r.fail(Action{Kind: Remove, Path: d.plugin(netconf.Shim)}, errors.New("the binaries are still needed: "+inventory.Some(needs)))
			}
		}
		return nil
	})
}

// purge removes portmap-shim last of the binaries, so that it is there to finish a killed run.
func (d *binDir) purge(binaries []string) {
	for _, name := range binaries {
		if path := d.plugin(name); !d.do(Action{Kind: Remove, Path: path}, func() error { return os.Remove(path) }) {
			return
		}
	}
	if folder := d.own(""); isAbsent(folder) || d.do(Action{Kind: Remove, Path: folder}, func() error { return os.RemoveAll(folder) }) {
		d.setRemembered(false)
	}
}

func (r *run) podsWithRecords(inv *inventory.Inventory) (needs []string) {
	if inv.Err != nil {
		needs = append(needs, "the rules cannot be read: "+logging.Message(inv.Err))
	}
	for _, file := range inv.Unreadable {
		needs = append(needs, file.Path+" cannot be read (see `portmap-shim doctor`)")
	}
	for _, a := range inv.Attachments {
		owner := a.Owner.String()
		hasOurRules := slices.ContainsFunc(a.Entries, func(entry hostport.Entry) bool { return !entry.IsStock() })
		switch dead := a.Liveness.Life == pod.Dead; {
		case a.Pending != nil, dead && hasOurRules:
			needs = append(needs, owner+" has a teardown to finish (run `portmap-shim repair`)")
		case hasOurRules, a.Record != nil && !a.Record.FromCache && !dead:
			needs = append(needs, owner+" has ports that portmap-shim mapped")
		}
	}
	return needs
}

func (r *run) wrappedPods(inv *inventory.Inventory) (needs []string) {
	for _, teardown := range inv.Wrapped {
		needs = append(needs, fmt.Sprintf("%s has a teardown of %s to finish (run `portmap-shim repair`)", teardown.Owner, teardown.Delegate))
	}
	for _, key := range r.Source.Wrapper().Living() {
		needs = appendNew(needs, inventory.Owner{Container: key.Container}.String()+" was added by iptables-shim")
	}
	return needs
}

// cachedPods finds pods without host ports too, of which we have no record.
func cachedPods(cache []netconf.CachedAttachment, ours []string) (needs []string) {
	hasOurs := func(list netconf.List) bool {
		return slices.ContainsFunc(list.Plugins, func(p netconf.Plugin) bool { return slices.Contains(ours, p.Type) })
	}
	for _, cached := range cache {
		if slices.ContainsFunc(cached.List.WithDelegates(), hasOurs) {
			owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod}
			needs = append(needs, fmt.Sprintf("%s has one of them in its cached configuration in %s", owner, netconf.CacheDirs[0]))
		}
	}
	return needs
}
