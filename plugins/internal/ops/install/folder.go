package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// folder is a folder of plugins during a run.
type folder struct {
	*run
	path    string
	journal journal
	// locked is the open folder; nil if the run takes no lock on it.
	locked *os.File
}

func (f *folder) plugin(name string) string { return filepath.Join(f.path, name) }

func (f *folder) own(name string) string { return filepath.Join(f.path, netconf.OwnDir, name) }

// has reports whether there is a plugin of that name, in its place or saved.
func (f *folder) has(name string) bool {
	_, found := netconf.Find(name, []string{f.path, f.own("")})
	return found
}

// taken returns the names that an install has taken, even if another program has put its plugin there since.
func (f *folder) taken() names {
	taken := names{}
	saved, _ := os.ReadDir(f.own("")) // there is none before the first install
	for _, entry := range saved {
		if name := entry.Name(); name != layout.Journal && !IsDraft(name) {
			taken[name] = netconf.Wrapper
		}
	}
	if taken[netconf.Stock] != "" {
		taken[netconf.Stock] = netconf.Shim
	}
	for _, name := range append(slices.Clone(DefaultWrap), netconf.Stock) {
		if ours := netconf.Identify(f.plugin(name)); ours != "" && !f.linksElsewhere(name) {
			taken[name] = ours
		}
	}
	return taken
}

// linksElsewhere reports whether a name leads to another folder, and so follows what is done there.
func (f *folder) linksElsewhere(name string) bool {
	target, err := filepath.EvalSymlinks(f.plugin(name))
	return err == nil && !layout.SameDir(filepath.Dir(target), f.path)
}

func (n names) sorted() []string { return slices.Sorted(maps.Keys(n)) }

// place copies one of our plugins to a name, unless it is there already. The last step before the
// rename is ready's. It is a copy, because installers write through links.
func (f *folder) place(ours, name string, ready func(draft string) error) bool {
	path := f.plugin(name)
	if f.release.matches(ours, path) {
		return true
	}
	return f.do(Action{Kind: Copy, Path: path}, func() error {
		return replace(path, func(draft string) error {
			if err := create(draft, f.release.content(ours), 0o755); err != nil {
				return err
			}
			return ready(draft)
		})
	})
}

// placeRelease puts both plugins under their own names, once each has been seen to run in the folder.
func (f *folder) placeRelease(ctx context.Context) bool {
	runs := func(draft string) error {
		if _, err := netconf.Versions(ctx, draft); err != nil {
			remedy := "check that the file is whole, and that " + f.path + " is not mounted noexec"
			return cmp.Or(context.Cause(ctx), error(cause.Of(err).WithRemedy(remedy)))
		}
		return nil
	}
	return f.place(netconf.Wrapper, netconf.Wrapper, runs) && f.place(netconf.Shim, netconf.Shim, runs)
}

// errStays ends a step that would break a plugin, which then keeps its name.
var errStays = errors.New("it stays unwrapped, because it does not answer VERSION from " + netconf.OwnDir)

// take puts one of our plugins under a name. Whatever else has the name becomes the original.
func (f *folder) take(ctx context.Context, ours, name string) {
	path, saved := f.plugin(name), f.own(name)
	lacksOriginal := ours == netconf.Wrapper && isAbsent(saved)
	ready := func(string) error { return nil }
	if isAbsent(path) || netconf.Identify(path) != "" {
		switch {
		case f.linksElsewhere(name):
		case lacksOriginal:
			_, gone := netconf.Original(path)
			f.fail(Save, path, gone)
		default:
			f.place(ours, name, ready)
		}
		return
	}

	_, mute := netconf.Versions(ctx, path)
	switch {
	case mute != nil && lacksOriginal:
		f.keep(path, "it stays unwrapped, because "+cause.Of(mute).Summary)
		return
	case mute != nil && isDamaged(mute) && !isAbsent(saved): // the original is the better one
	default:
		saving := Action{Kind: Save, Path: path, Detail: "the original is " + saved}
		if f.DryRun {
			f.Report(saving)
		}
		// Saving comes just before the rename, so that a plugin that another installer writes meanwhile is not lost.
		ready = func(string) error {
			err := f.save(ctx, name, mute == nil && ours == netconf.Wrapper)
			if err == nil {
				f.Report(saving)
			}
			return err
		}
	}
	f.place(ours, name, ready)
}

// isDamaged tells a file that is no whole program from a plugin that gave a bad answer, or a late one.
func isDamaged(err error) bool {
	signal := syscall.Signal(cause.Of(err).Evidence.ExitStatus - 128)
	return errors.Is(err, syscall.ENOEXEC) || signal == syscall.SIGSEGV || signal == syscall.SIGBUS
}

// save keeps the plugin's base name, by which a multi-call binary knows what to be.
func (f *folder) save(ctx context.Context, name string, mustRun bool) error {
	err := duplicate(f.plugin(name), f.own(name), "../")
	if err != nil || !mustRun {
		return err
	}
	// A script may look for other files beside itself.
	if _, err := netconf.Versions(ctx, f.own(name)); err != nil {
		return cmp.Or(os.Remove(f.own(name)), errStays)
	}
	return nil
}

// giveBack returns a name to its original.
func (f *folder) giveBack(name string) {
	path, saved := f.plugin(name), f.own(name)
	_, hasOriginal := netconf.Find(name, []string{f.own("")})
	switch {
	case !isAbsent(path) && netconf.Identify(path) == "":
		f.do(Action{Kind: Remove, Path: saved, Detail: "another " + name + " is back already"},
			func() error { return os.Remove(saved) })
	case hasOriginal:
		f.do(Action{Kind: Restore, Path: path}, func() error {
			if err := duplicate(saved, path, netconf.OwnDir+"/"); err != nil {
				return err
			}
			return os.Remove(saved)
		})
	case f.force || netconf.UsesOf(f.Lists, name) == nil:
		f.do(Action{Kind: Remove, Path: path}, func() error { return cmp.Or(os.RemoveAll(path), os.RemoveAll(saved)) })
	default:
		f.fail(Restore, path,
			fmt.Errorf("a network needs it, and there is no original at %s; put one in its place, or give --force", saved))
	}
}

// duplicate gives a file a second name, or copies a symbolic link. A relative target
// starts with the way back to the first folder, so that it leads to the same file.
func duplicate(from, to, wayBack string) error {
	return replace(to, func(draft string) error {
		target, notLink := os.Readlink(from)
		switch {
		case notLink != nil:
			return os.Link(from, draft)
		case filepath.IsAbs(target):
			return os.Symlink(target, draft)
		}
		return os.Symlink(strings.TrimPrefix(wayBack+target, netconf.OwnDir+"/../"), draft)
	})
}

// setRemembered adds the folder to those that commands find without --bin-dir, or takes it out.
func (f *folder) setRemembered(remember bool) {
	dirs := layout.RememberedBinDirs()
	if f.DryRun || remember == slices.Contains(dirs, f.path) {
		return
	}
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return dir == f.path })
	if remember {
		dirs = append(dirs, f.path)
	}
	if len(dirs) == 0 {
		_ = os.Remove(layout.BinDirsFile) // a folder that is listed in vain does no harm
	} else if err := writeJSON(layout.BinDirsFile, dirs, 0o700); err != nil && remember {
		f.note(f.path, "other commands will need --bin-dir, because it cannot be noted: "+err.Error())
	}
}
