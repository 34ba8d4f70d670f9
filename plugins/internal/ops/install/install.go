package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// Install brings every folder of plugins to what the options say, and writes nothing if all is in place.
func Install(ctx context.Context, target Target, options Options) error {
	if options.names()[netconf.Stock] == netconf.Shim && !options.Force {
		if err := checkNetworks(ctx, target.Source); err != nil {
			return err
		}
	}
	return apply(ctx, target, options)
}

// apply is the part of Install that works on files.
func apply(ctx context.Context, target Target, options Options) error {
	release, err := OpenRelease()
	defer release.Close() //nolint:staticcheck // even a release that lacks a plugin has open files
	if err != nil {
		return err
	}
	r := &run{Target: target, release: release, force: options.Force}
	defer r.unlock()
	return r.outcome(r.Files().Do(func() error { return r.install(ctx, options) }))
}

func (r *run) install(ctx context.Context, options Options) error {
	if err := r.checkWrap(options.Wrap); err != nil {
		return err
	}
	paths := r.foldersFor(options)
	for _, path := range paths {
		if !r.DryRun {
			_ = os.MkdirAll(path, 0o755) // for its lock; the first write says why it is not there
		}
	}
	if err := r.open(ctx, paths); err != nil {
		return err
	}
	for _, f := range r.folders {
		f.install(ctx, options)
	}
	r.editsRemain = options.BinariesOnly
	if !options.BinariesOnly && !r.failed && slices.ContainsFunc(r.folders, (*folder).hasEdits) {
		// An edit that named portmap-shim stays while it is all that keeps stock out.
		r.undoEdits(func(change netconf.Change, editors []*folder) bool {
			return editors != nil && (change.Kind == netconf.Wrap || options.names()[netconf.Stock] != "")
		})
	}
	return r.writeJournals()
}

// checkWrap refuses a name that looks mistyped.
func (r *run) checkWrap(wrap []string) error {
	dirs := r.Layouts.BinDirs
	for _, name := range wrap {
		_, found := netconf.Find(name, dirs)
		if !found && !r.force && !slices.Contains(DefaultWrap, name) {
			return cause.New(cause.InvalidConfig,
				fmt.Sprintf("nothing was changed, because --wrap %q names no plugin in %q", name, dirs)).
				WithRemedy("correct it, or give --force if the plugin comes later")
		}
	}
	return nil
}

// foldersFor passes over a read-only folder, as an immutable system has in /usr, if there is another.
func (r *run) foldersFor(options Options) []string {
	found := r.Layouts.BinDirs
	if installs := r.Layouts.Installs(); options.BinariesOnly && installs != nil && r.BinDirs == nil {
		return installs
	}
	writable := slices.DeleteFunc(slices.Clone(found), isReadOnly)
	if len(writable) == 0 || r.BinDirs != nil {
		return found
	}
	for _, dir := range found {
		if isReadOnly(dir) {
			r.note(dir, "it is read-only, so its plugins stay as they are")
		}
	}
	return writable
}

func isReadOnly(dir string) bool { return errors.Is(unix.Access(dir, unix.W_OK), unix.EROFS) }

// install writes the journal, then the plugins under their own names, and only then takes other names.
func (f *folder) install(ctx context.Context, options Options) {
	taken, wanted := f.taken(), options.names()
	if options.BinariesOnly {
		maps.Copy(wanted, taken)
	}
	// Where stock is nowhere to be found, or a conflist is about to name it again, ours is the only portmap.
	needsPortmap := f.hasEdits() || !slices.ContainsFunc(f.folders, (*folder).hasStock)
	maps.DeleteFunc(wanted, func(name, ours string) bool {
		return !f.has(name) && (ours != netconf.Shim || !needsPortmap)
	})

	maps.Copy(taken, wanted)
	if f.ConfDir != "" && !slices.Contains(f.journal.ConfDirs, f.ConfDir) {
		f.journal.ConfDirs = append(f.journal.ConfDirs, f.ConfDir)
	}
	if err := f.writeJournal(taken); err != nil {
		f.fail(Copy, f.plugin(netconf.Shim), err)
		return
	}
	f.setRemembered(!f.Layouts.IsKnownBinDir(f.path))
	if !f.placeRelease(ctx) {
		return
	}
	for _, name := range wanted.sorted() {
		f.take(ctx, wanted[name], name)
	}
	for _, name := range taken.sorted() {
		if wanted[name] == "" {
			f.giveBack(name)
		}
	}
}

// hasStock reports whether the folder has a portmap that is not ours, in its place or saved.
func (f *folder) hasStock() bool {
	return !isAbsent(f.own(netconf.Stock)) || findStock(f.path) != ""
}
