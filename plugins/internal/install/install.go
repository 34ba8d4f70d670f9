package install

import (
	"context"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// Options say how the plugins are put in the runtime's way.
type Options struct {
	// Wrap has the types of the plugins to wrap in iptables-shim.
	Wrap []string
	// AsPortmap takes stock's name, and leaves the type in the conflists alone.
	AsPortmap bool
	// BinariesOnly changes no conflist.
	BinariesOnly bool
}

// Install installs or upgrades. It changes nothing unless an ADD could succeed.
func Install(ctx context.Context, target Target, options Options) error {
	r := &run{Target: target}
	defer r.end()
	own, err := readBinaries()
	if err != nil {
		return err
	}
	if err := checkAdd(ctx, r.Site, options.Wrap); err != nil {
		return err
	}
	return r.outcome(r.Site.Files().Do(func() error {
		if r.Site.ListsErr != nil {
			return r.Site.ListsErr
		}
		r.noteDoubts()
		if err := r.checkWrap(options.Wrap); err != nil {
			return err
		}
		if !r.DryRun {
			if err := os.MkdirAll(r.BinDir, 0o755); err != nil {
				return err
			}
		}
		if err := r.begin(ctx); err != nil {
			return err
		}
		return r.install(ctx, own, options)
	}))
}

func (r *run) install(ctx context.Context, own binaries, options Options) (err error) {
	var files []confFile
	if !options.BinariesOnly {
		if files, err = r.readConfFiles(r.Site.ConfDir); err != nil {
			return err
		}
	}
	wanted := make([][]netconf.Change, len(files))
	for i, file := range files {
		wanted[i] = file.Wanted(!options.AsPortmap, options.Wrap)
		r.journal.add(file, wanted[i])
	}
	if err := r.writeJournal(); err != nil {
		return err
	}

	if !r.place(ctx, netconf.Wrapper, own.wrapper) || !r.place(ctx, netconf.Shim, own.shim) {
		return nil
	}
	// A name that was taken earlier gets the upgrade too.
	if options.AsPortmap || netconf.IsShim(r.bin(netconf.Stock)) {
		r.takeStockName(ctx, own.shim)
	}

	for i, file := range files {
		if file.err != nil {
			r.fail(Action{Kind: Edit, Path: file.path}, file.err)
		} else if len(wanted[i]) > 0 {
			r.edit(&file, file.Apply(wanted[i]), describe(wanted[i], "portmap becomes portmap-shim", " is wrapped"))
		}
	}
	if !options.BinariesOnly && !slices.ContainsFunc(files, confFile.mapsPorts) {
		r.Report(Action{Kind: Note, Path: r.Site.ConfDir, Detail: "no network there has portmap or portmap-shim; is it the runtime's --conf-dir?"})
	}
	return nil
}

// describe puts changes into words: one phrase for a retyping, and one that follows a wrapped plugin's type.
func describe(changes []netconf.Change, retyped, wrapped string) (details []string) {
	for _, change := range changes {
		if change.Kind == netconf.Retype {
			details = append(details, retyped)
		} else {
			details = append(details, change.Type+wrapped)
		}
	}
	return details
}
