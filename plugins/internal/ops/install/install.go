package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// Options say how the runtime is made to call our plugins.
type Options struct {
	// Wrap has the types of the plugins to wrap in iptables-shim.
	Wrap []string
	// AsPortmap takes stock's name, and leaves the type in the conflists alone.
	AsPortmap bool
	// BinariesOnly changes no conflist.
	BinariesOnly bool
	// Force edits conflists even if their runtime does not seem to search the folder of plugins.
	Force bool
	// Resume adds the Wrap and AsPortmap of the earlier install.
	Resume bool
}

// Validate checks options as they were typed, and trims the spaces around each type.
func (o Options) Validate() error {
	if o.BinariesOnly && len(o.Wrap) > 0 {
		return errors.New("--wrap edits conflists, which --binaries-only forbids")
	}
	for i, name := range o.Wrap {
		if o.Wrap[i] = strings.TrimSpace(name); slices.Contains([]string{"", netconf.Shim, netconf.Wrapper}, o.Wrap[i]) {
			return fmt.Errorf("--wrap takes the types of other plugins, such as bridge,firewall, and not %q", name)
		}
	}
	return nil
}

// Install installs or upgrades, and writes nothing if all is in place. Unless an
// ADD could succeed, it only puts back a binary that a conflist names.
func Install(ctx context.Context, target Target, options Options) error {
	layouts, err := target.Source.Layouts.Choose()
	if err != nil {
		return err
	}
	err = checkAdd(ctx, target.Source, layouts, options.Wrap)
	if err == nil {
		return apply(ctx, target, layouts, options)
	}
	// Without the binary no pod could be deleted either.
	if lacksOurPlugin(target.Source, layouts) {
		err = errors.Join(err, apply(ctx, target, layouts, Options{BinariesOnly: true}))
	}
	return err
}

// apply is the part of Install that works on files.
func apply(ctx context.Context, target Target, layouts []layout.Layout, options Options) error {
	r := &run{Target: target}
	defer r.unlock()
	release, err := OpenRelease()
	if err != nil {
		release.Close()
		return err
	}
	defer release.Close()
	return r.outcome(r.Source.Files().Do(func() error {
		if err := r.checkLayouts(layouts, options); err != nil {
			return err
		}
		if options.AsPortmap {
			layouts = slices.Clone(layouts)
			for i, l := range layouts {
				layouts[i] = l.WithStockDirs()
			}
		}
		binDirs := binDirsOf(layouts)
		for _, dir := range binDirs {
			if err := r.makeDir(dir); err != nil {
				return err
			}
		}
		if err := r.lock(ctx, layouts, binDirs); err != nil {
			return err
		}
		for _, l := range layouts {
			if err := r.install(ctx, l, release, options); err != nil {
				return err
			}
		}
		return nil
	}))
}

func (r *run) makeDir(dir string) error {
	if r.DryRun {
		return nil
	}
	return os.MkdirAll(dir, 0o755)
}

// install writes the journals, then the binaries, and only then the conflists that name them.
func (r *run) install(ctx context.Context, l layout.Layout, release Release, options Options) error {
	dirs, err := r.openBinDirs(l.BinDirs)
	if err != nil {
		return err
	}
	if options.Resume {
		options = withEarlier(options, dirs)
	}
	var files []confFile
	if !options.BinariesOnly {
		if files, err = r.readConfFiles(l.ConfDir); err != nil {
			return err
		}
		// A network may have come while this run waited for the lock.
		l.Lists, _ = netconf.Load(l.ConfDir)
	}
	changes := make([][]netconf.Change, len(files))
	for i, file := range files {
		changes[i] = r.withoutUnsafeWraps(l, file, file.MissingChanges(!options.AsPortmap, options.Wrap))
	}

	for _, dir := range dirs {
		if err := dir.record(l.ConfDir, files, changes); err != nil {
			return err
		}
		if !dir.placeRelease(ctx, release, options.AsPortmap) {
			return nil
		}
	}

	for i, file := range files {
		if file.err != nil {
			r.fail(Action{Kind: Edit, Path: file.path, leftOut: true}, file.err)
		} else if len(changes[i]) > 0 && r.edit(&file, file.Apply(changes[i]), describe(changes[i], "portmap becomes portmap-shim", " is wrapped")) {
			r.noteWriter(l, file, changes[i])
		}
	}
	if !options.BinariesOnly && !slices.ContainsFunc(files, confFile.mapsPorts) {
		r.note(l.ConfDir, "no network there has portmap or portmap-shim; is it the runtime's --conf-dir?")
	}
	return nil
}

// withEarlier reads the options of an earlier install from what it left. An uninstall leaves none.
func withEarlier(options Options, dirs []*binDir) Options {
	options.Wrap = slices.Clone(options.Wrap)
	for _, dir := range dirs {
		options.AsPortmap = options.AsPortmap || !isAbsent(dir.own(netconf.Stock)) || netconf.IsShim(dir.plugin(netconf.Stock))
		for _, file := range dir.journal.Files {
			for _, change := range file.Changes {
				if change.Kind == netconf.Wrap {
					options.Wrap = appendNew(options.Wrap, change.Type)
				}
			}
		}
	}
	return options
}

// withoutUnsafeWraps reports and drops the wraps that would hide a subnet from podman or nerdctl.
func (r *run) withoutUnsafeWraps(l layout.Layout, file confFile, changes []netconf.Change) []netconf.Change {
	i := slices.IndexFunc(l.Lists, func(list netconf.List) bool { return list.Path == file.path })
	return slices.DeleteFunc(changes, func(change netconf.Change) bool {
		if i < 0 || change.Kind != netconf.Wrap || change.Delegate != "" {
			return false
		}
		reader := l.SubnetReader(l.Lists[i], change.Type)
		if reader != "" {
			r.fail(Action{Kind: Edit, Path: file.path, leftOut: true}, fmt.Errorf(
				"%[1]s stays unwrapped, because %[2]s would not see its subnet and would give the same addresses to another network; leave %[1]s out of --wrap",
				change.Type, reader))
		}
		return reader != ""
	})
}

// noteWriter warns that an edit will not last, or will not reach later networks.
func (r *run) noteWriter(l layout.Layout, file confFile, changes []netconf.Change) {
	if writer := l.ConflistWriter(file.path); writer != "" && slices.ContainsFunc(changes, isRetype) {
		r.note("", writer+" names stock portmap whenever it writes a conflist; to stay installed, use --as-portmap or run portmap-shim-agent --install")
	}
}

func isRetype(change netconf.Change) bool { return change.Kind == netconf.Retype }

// describe puts changes into words: one phrase for a changed type, and one that follows a wrapped plugin's type.
func describe(changes []netconf.Change, retyped, wrapped string) (details []string) {
	for _, change := range changes {
		if isRetype(change) {
			details = append(details, retyped)
		} else {
			details = append(details, change.Type+wrapped)
		}
	}
	return details
}
