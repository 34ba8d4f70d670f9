package install

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// ourTypes are the plugin types that lead to our binaries.
func (r *run) ourTypes() []string {
	ours := []string{netconf.Wrapper, netconf.Shim}
	if !r.hasStock && netconf.IsShim(r.bin(netconf.Stock)) {
		return slices.Insert(ours, 0, netconf.Stock)
	}
	return ours
}

func (r *run) presentBinaries() []string {
	return slices.DeleteFunc(r.ourTypes(), func(name string) bool { return isAbsent(r.bin(name)) })
}

func (r *run) keepBinaries() error {
	return r.Site.Files().Do(func() error {
		if len(r.presentBinaries()) > 0 {
			r.Report(Action{Kind: Keep, Path: r.BinDir, Detail: "a runtime may call our binaries for the DEL of an older pod; --purge removes them once none needs them"})
		}
		return nil
	})
}

// purgeUnlessNeeded removes the binaries, or says what still needs them.
func (r *run) purgeUnlessNeeded(inv *inventory.Inventory, files []confFile) error {
	needs, cache := append(r.podsWithRecords(inv), r.wrappedPods(inv)...), netconf.ReadCache(r.Site.Node.Host)
	return r.Site.Files().Do(func() error {
		ours := r.ourTypes()
		needs = append(needs, cachedPods(cache, ours)...)
		for _, file := range files {
			if slices.ContainsFunc(ours, file.names) {
				needs = append(needs, file.path+" names one of them")
			}
		}
		switch binaries := r.presentBinaries(); {
		case len(needs) == 0 && !r.failed:
			r.purge(binaries)
		case len(needs) > 0 && len(binaries) > 0:
			r.fail(Action{Kind: Remove, Path: r.bin(netconf.Shim)}, errors.New("the binaries are still needed: "+inventory.Some(needs)))
		}
		return nil
	})
}

// purge removes portmap-shim last of the binaries, so that it is there to finish a killed run.
func (r *run) purge(binaries []string) {
	for _, name := range binaries {
		if path := r.bin(name); !r.do(Action{Kind: Remove, Path: path}, func() error { return os.Remove(path) }) {
			return
		}
	}
	if folder := r.own(""); !isAbsent(folder) {
		r.do(Action{Kind: Remove, Path: folder}, func() error { return os.RemoveAll(folder) })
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
		switch dead := a.Liveness.Life == hostport.Dead; {
		case a.Pending != nil, dead && hasOurRules:
			needs = append(needs, owner+" has a teardown to finish (run `portmap-shim repair`)")
		case hasOurRules, a.Record != nil && !dead:
			needs = append(needs, owner+" was added by portmap-shim")
		}
	}
	return needs
}

func (r *run) wrappedPods(inv *inventory.Inventory) (needs []string) {
	for _, teardown := range inv.Wrapped {
		needs = append(needs, fmt.Sprintf("%s has a teardown of %s to finish (run `portmap-shim repair`)", teardown.Owner, teardown.Delegate))
	}
	for _, dir := range r.Site.Dirs {
		for _, key := range dir.Wrapper().Living() {
			needs = including(needs, inventory.Owner{Container: key.Container}.String()+" was added by iptables-shim")
		}
	}
	return needs
}

// cachedPods finds pods without host ports too, of which we have no record.
func cachedPods(cache []netconf.CachedAttachment, ours []string) (needs []string) {
	for _, cached := range cache {
		if slices.ContainsFunc(cached.List.Plugins, func(p netconf.Plugin) bool { return slices.Contains(ours, p.Type) }) {
			owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod}
			needs = append(needs, fmt.Sprintf("%s has one of them in its cached configuration in %s", owner, netconf.CacheDir))
		}
	}
	return needs
}
