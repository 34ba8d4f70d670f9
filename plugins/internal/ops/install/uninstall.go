package install

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// Rollback says how far an uninstall goes.
type Rollback struct {
	// All takes our plugins out of every conflist, whoever put them there.
	All bool
	// Force goes on even if a plugin that a network needs has no original.
	Force bool
	// Purge removes the binaries, if nothing needs them.
	Purge bool
}

// Uninstall gives every name back, and puts back the conflists that an earlier release edited.
func Uninstall(ctx context.Context, target Target, options Rollback) error {
	r := &run{Target: target, force: options.Force}
	defer r.unlock()
	var naming []string
	err := r.Files().Do(func() error {
		if err := r.open(ctx, r.Layouts.BinDirs); err != nil {
			return err
		}
		naming = r.rollBack(options.All)
		return r.writeJournals()
	})
	if err != nil {
		return r.outcome(err)
	}

	ctx, cancel := context.WithTimeout(ctx, r.Node.Settings.Timeout)
	defer cancel()
	inv := r.Snapshot(ctx)
	r.nameStranded(ctx, inv)
	needs := r.needs(inv, naming)
	err = r.Files().Do(func() error {
		for _, f := range r.folders {
			f.purge(options.Purge, needs)
		}
		return nil
	})
	if options.Purge && !r.DryRun && !r.failed && needs == nil && err == nil {
		err = loopback.Purge()
	}
	return r.outcome(err)
}

// rollBack returns the conflists that still name our plugins.
func (r *run) rollBack(all bool) []string {
	lost := !all && !slices.ContainsFunc(r.folders, (*folder).hasJournal)
	noteLoss := sync.OnceFunc(func() {
		r.note(r.folders[0].own(layout.Journal),
			"there is no journal of install's changes, so every network goes back to stock")
	})
	naming := r.undoEdits(func(change netconf.Change, editors []*folder) bool {
		if lost {
			noteLoss()
		}
		return (all || lost || editors != nil) && (change.Kind == netconf.Wrap || r.findsStock(editors))
	})
	for _, f := range r.folders {
		for _, name := range f.taken().sorted() {
			f.giveBack(name)
		}
	}
	return naming
}

// findsStock reports whether a conflist may name portmap again, and says why not.
func (r *run) findsStock(editors []*folder) bool {
	if !slices.ContainsFunc(r.folders, (*folder).hasStock) {
		editors = append(editors, r.folders[0])
	}
	for _, f := range editors {
		if !f.hasStock() && !r.force {
			r.fail(Restore, f.plugin(netconf.Stock),
				errors.New("there is no stock portmap; put it there, or give --force if the runtime finds it elsewhere"))
			return false
		}
	}
	return true
}
