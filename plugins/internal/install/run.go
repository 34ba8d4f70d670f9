// Package install puts the plugins on a live node, and takes them off again.
//
// Every step is one rename or one write, and the steps come in an order in which
// no conflist ever names a plugin that is not there. So a run may be killed at
// any point, and the next one finishes its work.
package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
)

// Kind is what an action does.
type Kind string

// The kinds. The last three change nothing.
const (
	// Copy puts one of our binaries in place.
	Copy Kind = "copy"
	// Edit changes a network's configuration.
	Edit Kind = "edit"
	// Save keeps stock portmap aside, and Restore gives it its name back.
	Save    Kind = "save"
	Restore Kind = "restore"
	Remove  Kind = "remove"
	// Keep tells of a file that stays as it is, and why.
	Keep Kind = "keep"
	// Strand tells of a pod's mappings that stock portmap could not remove.
	Strand Kind = "strand"
	// Note tells of anything else that the operator should know.
	Note Kind = "note"
)

// Action is one thing that was done or tried; in a dry run, one that would be.
type Action struct {
	Kind Kind   `json:"action"`
	Path string `json:"path,omitempty"`
	// Owner is set for Strand.
	*inventory.Owner
	Detail string `json:"detail,omitempty"`
	// Diff is set for Edit, in the unified format.
	Diff string `json:"diff,omitempty"`
	// Failure is why the action was not done.
	Failure *cause.Error `json:"error,omitempty"`
}

// Target is what both commands work on.
type Target struct {
	Site   *inventory.Source
	BinDir string
	DryRun bool
	// Report is told of each action as it ends.
	Report func(Action)
}

// ErrIncomplete ends a run whose failures have been reported as actions.
var ErrIncomplete = errors.New("not everything was done")

// run is one command at work. Its paths hold only within Site.Files.
type run struct {
	Target
	journal journal
	locks   []*os.File
	failed  bool
	// hasStock is true once stock portmap has its name, or would have but for a dry run.
	hasStock bool
}

// do takes a step, unless this is a dry run, and reports whether all is well.
func (r *run) do(action Action, step func() error) bool {
	if !r.DryRun {
		if err := step(); err != nil {
			r.fail(action, err)
			return false
		}
	}
	r.Report(action)
	return true
}

func (r *run) fail(action Action, err error) {
	r.failed, action.Failure = true, cause.Of(err)
	r.Report(action)
}

func (r *run) outcome(err error) error {
	if _, aboutFile := errors.AsType[*fs.PathError](err); aboutFile && cause.Is(err, cause.Unknown) {
		return cause.Wrap(cause.InvalidConfig, err).WithRemedy("give --bin-dir and --conf-dir folders that can be written")
	}
	if err == nil && r.failed {
		return ErrIncomplete
	}
	return err
}

func (r *run) bin(name string) string { return filepath.Join(r.BinDir, name) }

// own is the path of a file in our folder among the plugins. It is there, and not
// in a data folder, because it lives and dies with the binaries.
func (r *run) own(name string) string { return filepath.Join(r.BinDir, "portmap-shim.d", name) }

// begin waits for other runs to end, and reads the journal. The locks are on the
// folders themselves, which a container shares with the host if it can install at all.
func (r *run) begin(ctx context.Context) error {
	if !r.DryRun {
		ctx, cancel := context.WithTimeout(ctx, r.Site.Node.Settings.Timeout)
		defer cancel()
		for _, dir := range []string{r.BinDir, r.Site.ConfDir} {
			if err := r.lock(ctx, dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return r.readJournal()
}

func (r *run) lock(ctx context.Context, dir string) error {
	if slices.ContainsFunc(r.locks, func(held *os.File) bool { return isSameFile(held.Name(), dir) }) {
		return nil
	}
	folder, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	r.locks = append(r.locks, folder)
	for range retry.Attempts(ctx) {
		if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("flock "+dir, err)
		}
	}
	return cause.New(cause.LockTimeout, fmt.Sprintf("another install or uninstall still holds the lock on %s", dir)).
		WithRemedy("let it end, and try again")
}

func (r *run) end() {
	for _, folder := range r.locks {
		folder.Close()
	}
}
