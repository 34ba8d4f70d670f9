package install

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// binaries are this release's. They are read before anything is replaced, since
// they may lie in the folder that they go to, or outside the host's root.
type binaries struct{ shim, wrapper []byte }

func readBinaries() (b binaries, err error) {
	self, err := os.Executable()
	if err != nil {
		return b, err
	}
	if b.shim, err = os.ReadFile("/proc/self/exe"); err != nil {
		return b, err
	}
	if b.wrapper, err = os.ReadFile(filepath.Join(filepath.Dir(self), netconf.Wrapper)); err != nil {
		return b, cause.Wrap(cause.BinaryMissing, err).WithRemedy("put " + netconf.Wrapper + " beside " + self)
	}
	return b, nil
}

// place puts a binary in the folder of plugins, once it has been seen to run there.
func (r *run) place(ctx context.Context, name string, content []byte) bool {
	path := r.bin(name)
	if !r.DryRun {
		discardDraft(path)
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o100 != 0 {
		if old, _ := os.ReadFile(path); bytes.Equal(old, content) {
			return true
		}
	}
	return r.do(Action{Kind: Copy, Path: path}, func() error {
		return replace(path, func(draft string) error {
			if err := create(draft, content, 0o755); err != nil {
				return err
			}
			if _, err := netconf.Versions(ctx, draft); err != nil {
				return cmp.Or(context.Cause(ctx), error(cause.Of(err).WithRemedy("check that the file is whole, and that "+r.BinDir+" is not mounted noexec")))
			}
			return nil
		})
	})
}

// takeStockName puts a copy of portmap-shim in stock's place. It is not a link,
// through which an installer that brings stock back would overwrite ours.
func (r *run) takeStockName(ctx context.Context, shim []byte) {
	path := r.bin(netconf.Stock)
	if isSameFile(path, r.bin(netconf.Shim)) {
		return // the operator's own link, which follows each upgrade
	}
	if isAbsent(path) || netconf.IsShim(path) || r.saveStock() {
		r.place(ctx, netconf.Stock, shim)
	}
}

// saveStock keeps stock's base name, by which a multi-call binary knows what to be.
func (r *run) saveStock() bool {
	path, saved := r.bin(netconf.Stock), r.own(netconf.Stock)
	return r.do(Action{Kind: Save, Path: path, Detail: "the original is " + saved}, func() error {
		return duplicate(path, saved, func(target string) string { return "../" + target })
	})
}

// restoreStock reports whether stock has its name, or would have after a dry run.
func (r *run) restoreStock(files []confFile) bool {
	path, saved := r.bin(netconf.Stock), r.own(netconf.Stock)
	_, present := netconf.Find(netconf.Stock, []string{r.BinDir})
	_, savedRuns := netconf.Find(netconf.Stock, []string{r.own("")})
	switch {
	case present && !netconf.IsShim(path):
		if !isAbsent(saved) {
			r.do(Action{Kind: Remove, Path: saved, Detail: "stock portmap is back already"}, func() error { return os.Remove(saved) })
		}
		return true
	case savedRuns:
		return r.do(Action{Kind: Restore, Path: path}, func() error {
			if err := duplicate(saved, path, func(target string) string { return strings.TrimPrefix(target, "../") }); err != nil {
				return err
			}
			return os.Remove(saved)
		})
	case present && slices.ContainsFunc(files, confFile.mapsPorts):
		r.fail(Action{Kind: Restore, Path: path}, fmt.Errorf("it is portmap-shim, and there is no original at %s; put stock portmap in its place", saved))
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
