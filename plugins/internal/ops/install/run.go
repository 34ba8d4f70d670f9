// Package install puts the plugins on a live node, and takes them off again.
//
// It takes the names of stock's plugins, so that no conflist has to change. Every step is one rename, and
// a name is taken only once its original is saved. So a run may be killed at any point: each name still runs,
// and the next run finishes the work.
package install

import (
	"errors"
	"io/fs"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// Target is what both commands work on.
type Target struct {
	*inventory.Source
	DryRun bool
	// Report is called as each action ends.
	Report func(Action)
}

// ErrIncomplete ends a run whose failures have been reported as actions.
var ErrIncomplete = errors.New("not everything was done")

// run is one command in progress. Its paths are valid only within Source.Files.
type run struct {
	Target
	release Release
	force   bool
	folders []*folder
	failed  bool
	// editsRemain is true if a conflist may still have a change that a journal lists.
	editsRemain bool
}

// do takes a step, unless this is a dry run, and reports whether it succeeded.
func (r *run) do(action Action, step func() error) bool {
	var err error
	if !r.DryRun {
		err = step()
	}
	if errors.Is(err, errStays) {
		r.keep(action.Path, err.Error())
		return false
	}
	r.failed = r.failed || err != nil
	action.Failure = cause.Of(err)
	r.Report(action)
	return err == nil
}

func (r *run) fail(kind Kind, path string, err error) {
	r.failed = true
	r.Report(Action{Kind: kind, Path: path, Failure: cause.Of(err)})
}

func (r *run) keep(path, why string) { r.Report(Action{Kind: Keep, Path: path, Detail: why}) }

func (r *run) note(path, detail string) { r.Report(Action{Kind: Note, Path: path, Detail: detail}) }

func (r *run) outcome(err error) error {
	if _, aboutFile := errors.AsType[*fs.PathError](err); aboutFile && cause.Is(err, cause.Unknown) {
		return cause.Wrap(cause.InvalidConfig, err).WithRemedy("give --bin-dir and --conf-dir folders that can be written")
	}
	if err == nil && r.failed {
		return ErrIncomplete
	}
	return err
}
