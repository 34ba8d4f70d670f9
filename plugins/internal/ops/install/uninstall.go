package install

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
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

// Uninstall undoes every install that the node's layouts lead to. Unlike Install,
// it has no need to choose among them.
func Uninstall(ctx context.Context, target Target, options Rollback) error {
	r := &run{Target: target}
	defer r.unlock()
	layouts, paths := r.Source.Layouts.All, r.Source.Layouts.Installs
	if paths == nil {
		paths = binDirsOf(layouts)
	}
	var files []confFile
	err := r.Source.Files().Do(func() (err error) {
		if err := r.lock(ctx, layouts, paths); err != nil {
			return err
		}
		if _, err := r.openBinDirs(paths); err != nil {
			return err
		}
		var confDirs []string
		for _, dir := range r.binDirs {
			confDirs = append(confDirs, dir.confDirs()...)
		}
		if files, err = r.readConfFiles(confDirs...); err != nil {
			return err
		}
		return r.rollBack(files, options)
	})
	if err != nil {
		return r.outcome(err)
	}

	// Pods may still have records in a data folder that no conflist names any longer.
	for _, d := range r.binDirs {
		for _, dataDir := range d.journal.DataDirs {
			r.Source.AddDataDir(dataDir)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout())
	defer cancel()
	inv := r.Source.Snapshot(ctx)
	r.nameStranded(ctx, inv)
	if options.Purge {
		return r.outcome(r.purgeUnlessNeeded(inv, files))
	}
	return r.outcome(r.keepBinaries())
}

// confDirs returns the folders whose conflists may name the plugins in this one.
func (d *binDir) confDirs() []string {
	dirs := slices.Clone(d.journal.ConfDirs)
	for _, l := range d.Source.Layouts.All {
		if d.Source.ConfDir != "" || layout.Contains(slices.Concat(l.SearchPaths()...), d.path) {
			dirs = appendNew(dirs, l.ConfDir)
		}
	}
	return dirs
}

func (d *binDir) hasJournal() bool { return d.journal.Format != 0 }

func (r *run) rollBack(files []confFile, options Rollback) error {
	if !options.All && !slices.ContainsFunc(r.binDirs, (*binDir).hasJournal) && slices.ContainsFunc(files, confFile.namesOurs) {
		options.All = true
		r.note(r.binDirs[0].own(layout.Journal), "there is no journal of install's changes, so every network goes back to stock")
	}
	for _, d := range r.binDirs {
		if !r.DryRun {
			for _, path := range []string{d.plugin(netconf.Shim), d.plugin(netconf.Wrapper), d.plugin(netconf.Stock), d.own(netconf.Stock), d.own(layout.Journal)} {
				discardDraft(path)
			}
		}
		d.hasStock = d.restoreStock(files)
	}

	var unfinished []confFile
	for i := range files {
		if !r.revert(&files[i], options) {
			unfinished = append(unfinished, files[i])
		}
	}
	for _, d := range r.binDirs {
		// A file that was deleted, or that its owner has rewritten, drops out of the
		// journal. An empty journal stays, or the next run would take it for lost.
		if d.journal.keepOnly(unfinished); d.hasJournal() {
			if err := d.writeJournal(); err != nil {
				return err
			}
		}
	}
	return nil
}

// revert reports whether nothing is left to do in the file.
func (r *run) revert(file *confFile, options Rollback) bool {
	if file.err != nil {
		if file.namesOurs() || slices.ContainsFunc(r.binDirs, func(d *binDir) bool { return d.journal.entryOf(*file) != nil }) {
			r.fail(Action{Kind: Edit, Path: file.path}, file.err)
		}
		return false
	}
	var undo, foreign []netconf.Change
	for _, change := range file.PresentChanges() {
		if change, known := r.findInJournals(*file, change); known || options.All {
			undo = append(undo, change)
		} else {
			foreign = append(foreign, change)
		}
	}
	if len(foreign) > 0 {
		r.Report(Action{Kind: Keep, Path: file.path, Detail: strings.Join(describe(foreign, "it names portmap-shim", " is wrapped"), ", ") +
			", which install did not do; --all undoes that too"})
	}

	done := true
	if searched, found := r.findStock(file.dir); !found && slices.ContainsFunc(undo, isRetype) {
		absent := "there is no stock portmap in " + strings.Join(searched, ", ")
		if options.Force {
			r.note(file.path, absent+", so pods start only if the runtime finds it elsewhere")
		} else {
			r.fail(Action{Kind: Edit, Path: file.path}, fmt.Errorf("%s; put it there, or give --force if the runtime finds it elsewhere", absent))
			done, undo = false, slices.DeleteFunc(undo, isRetype)
		}
	}
	if len(undo) == 0 {
		return done
	}
	return r.edit(file, file.Undo(undo), describe(undo, "portmap-shim becomes portmap", " is unwrapped")) && done
}

func (r *run) findInJournals(file confFile, change netconf.Change) (netconf.Change, bool) {
	for _, d := range r.binDirs {
		if recorded, found := d.journal.find(file, change); found {
			return recorded, true
		}
	}
	return change, false
}

// findStock reports whether the runtime of a folder of conflists would find stock portmap.
func (r *run) findStock(confDir string) (searched []string, found bool) {
	for _, d := range r.binDirs {
		if layout.Contains(d.confDirs(), confDir) {
			searched, found = append(searched, d.path), found || d.hasStock
		}
	}
	for _, l := range r.Source.Layouts.All {
		found = found || l.ConfDir == confDir && l.MissingFrom(netconf.Stock) == nil && l.RunsStock(netconf.Stock)
	}
	return searched, found
}
