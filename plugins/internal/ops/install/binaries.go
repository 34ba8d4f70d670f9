package install

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// placeRelease reports whether both plugins are in place.
func (d *binDir) placeRelease(ctx context.Context, release Release, asPortmap bool) bool {
	if d.placed {
		return true
	}
	if !d.place(ctx, release, netconf.Wrapper, netconf.Wrapper) || !d.place(ctx, release, netconf.Shim, netconf.Shim) {
		return false
	}
	// If an earlier install took stock's name, that copy gets the upgrade too.
	if asPortmap || netconf.IsShim(d.plugin(netconf.Stock)) {
		d.takeStockName(ctx, release)
	}
	d.setRemembered(!d.Source.Layouts.IsKnownBinDir(d.path))
	d.placed = true
	return true
}

// place copies a plugin into the folder, and names it once the copy has been seen to run there.
func (d *binDir) place(ctx context.Context, release Release, name, as string) bool {
	path := d.plugin(as)
	if !d.DryRun {
		discardDraft(path)
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o100 != 0 && release.matches(name, path) {
		return true
	}
	return d.do(Action{Kind: Copy, Path: path}, func() error {
		return replace(path, func(draft string) error {
			if err := create(draft, release.content(name), 0o755); err != nil {
				return err
			}
			if _, err := netconf.Versions(ctx, draft); err != nil {
				return cmp.Or(context.Cause(ctx), error(cause.Of(err).WithRemedy("check that the file is whole, and that "+d.path+" is not mounted noexec")))
			}
			return nil
		})
	})
}

// takeStockName puts a copy of portmap-shim in stock's place. It is not a link,
// through which an installer that brings stock back would overwrite ours.
func (d *binDir) takeStockName(ctx context.Context, release Release) {
	path := d.plugin(netconf.Stock)
	if isSameFile(path, d.plugin(netconf.Shim)) {
		return // the operator's own link, which follows each upgrade
	}
	if isAbsent(path) || netconf.IsShim(path) || d.saveStock() {
		d.place(ctx, release, netconf.Shim, netconf.Stock)
	}
}

// saveStock keeps stock's base name, by which a multi-call binary knows what to be.
func (d *binDir) saveStock() bool {
	path, saved := d.plugin(netconf.Stock), d.own(netconf.Stock)
	return d.do(Action{Kind: Save, Path: path, Detail: "the original is " + saved}, func() error {
		return duplicate(path, saved, func(target string) string { return "../" + target })
	})
}

// restoreStock reports whether stock has its name, or would have after a dry run.
func (d *binDir) restoreStock(files []confFile) bool {
	path, saved := d.plugin(netconf.Stock), d.own(netconf.Stock)
	_, present := netconf.Find(netconf.Stock, []string{d.path})
	_, savedRuns := netconf.Find(netconf.Stock, []string{d.own("")})
	switch {
	case present && !netconf.IsShim(path):
		if !isAbsent(saved) {
			d.do(Action{Kind: Remove, Path: saved, Detail: "stock portmap is back already"}, func() error { return os.Remove(saved) })
		}
		return true
	case savedRuns:
		return d.do(Action{Kind: Restore, Path: path}, func() error {
			if err := duplicate(saved, path, func(target string) string { return strings.TrimPrefix(target, "../") }); err != nil {
				return err
			}
			return os.Remove(saved)
		})
	case present && slices.ContainsFunc(files, confFile.mapsPorts):
		d.fail(Action{Kind: Restore, Path: path}, fmt.Errorf("it is portmap-shim, and there is no original at %s; put stock portmap in its place", saved))
	}
	return false
}

// duplicate gives a file a second name, or copies a symbolic link. A relative
// target is adjusted, so that it leads to the same file from the other folder.
func duplicate(from, to string, adjust func(target string) string) error {
	return replace(to, func(draft string) error {
		target, notLink := os.Readlink(from)
		switch {
		case notLink != nil:
			return os.Link(from, draft)
		case filepath.IsAbs(target):
			return os.Symlink(target, draft)
		}
		return os.Symlink(adjust(target), draft)
	})
}
