package install

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// Rollback says how far an uninstall goes.
type Rollback struct {
	// All takes our plugins out of every conflist, whoever put them there.
	All bool
	// Force switches to stock portmap even if it is not in the folder of plugins.
	Force bool
	// Purge removes the binaries, if nothing needs them.
	Purge bool
}

// Uninstall undoes what Install did with the target's folder of plugins.
func Uninstall(ctx context.Context, target Target, options Rollback) error {
	r := &run{Target: target}
	defer r.end()
	var files []confFile
	err := r.Site.Files().Do(func() (err error) {
		if err := r.begin(ctx); err != nil {
			return err
		}
		if files, err = r.readConfFiles(r.journal.ConfDirs...); err != nil {
			return err
		}
		return r.rollBack(files, options)
	})
	if err != nil {
		return r.outcome(err)
	}

	// Pods may still have records in a data folder that no conflist names any longer.
	for _, dir := range r.journal.DataDirs {
		r.Site.AddDataDir(dir)
	}
	ctx, cancel := context.WithTimeout(ctx, r.Site.Node.Settings.Timeout)
	defer cancel()
	inv := r.Site.Snapshot(ctx)
	r.nameStranded(ctx, inv)
	if options.Purge {
		return r.outcome(r.purgeUnlessNeeded(inv, files))
	}
	return r.outcome(r.keepBinaries())
}

func (r *run) rollBack(files []confFile, options Rollback) error {
	hasJournal := r.journal.Format != 0
	if !hasJournal && !options.All && slices.ContainsFunc(files, confFile.namesOurs) {
		options.All = true
		r.Report(Action{Kind: Note, Path: r.own(journalName), Detail: "there is no journal of install's changes, so every network goes back"})
	}
	if !r.DryRun {
		for _, path := range []string{r.bin(netconf.Shim), r.bin(netconf.Wrapper), r.bin(netconf.Stock), r.own(netconf.Stock), r.own(journalName)} {
			discardDraft(path)
		}
	}
	r.hasStock = r.restoreStock(files)

	// A file that is deleted, or that its owner has rewritten, drops out of the journal.
	var unfinished []editedFile
	for i := range files {
		entry := r.journal.entryOf(files[i])
		if !r.revert(&files[i], options) && entry != nil {
			unfinished = append(unfinished, *entry)
		}
	}
	if !hasJournal {
		return nil
	}
	// It stays even when it is empty, or the next run would take it for lost.
	r.journal.Files = unfinished
	return r.writeJournal()
}

// revert reports whether nothing is left to do in the file.
func (r *run) revert(file *confFile, options Rollback) bool {
	if file.err != nil {
		if file.namesOurs() || r.journal.entryOf(*file) != nil {
			r.fail(Action{Kind: Edit, Path: file.path}, file.err)
		}
		return false
	}
	var undo, foreign []netconf.Change
	for _, change := range file.Present() {
		if change, known := r.journal.find(*file, change); known || options.All {
			undo = append(undo, change)
		} else {
			foreign = append(foreign, change)
		}
	}
	if len(foreign) > 0 {
		r.Report(Action{Kind: Keep, Path: file.path, Detail: strings.Join(describe(foreign, "it names portmap-shim", " is wrapped"), ", ") +
			", which install did not do; --all undoes that too"})
	}

	done, retypes := true, func(change netconf.Change) bool { return change.Kind == netconf.Retype }
	if absent := "there is no stock portmap in " + r.BinDir; !r.hasStock && slices.ContainsFunc(undo, retypes) {
		if options.Force {
			r.Report(Action{Kind: Note, Path: file.path, Detail: absent + ", so pods start only if the runtime finds it elsewhere"})
		} else {
			r.fail(Action{Kind: Edit, Path: file.path}, fmt.Errorf("%s; put it there, or give --force if the runtime finds it elsewhere", absent))
			done, undo = false, slices.DeleteFunc(undo, retypes)
		}
	}
	if len(undo) == 0 {
		return done
	}
	return r.edit(file, file.Undo(undo), describe(undo, "portmap-shim becomes portmap", " is unwrapped")) && done
}
