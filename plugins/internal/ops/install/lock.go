package install

import (
	"context"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// open waits for other runs to end, and reads the folders' journals. The locks are on the
// folders themselves, which a container shares with the host if it can install at all.
func (r *run) open(ctx context.Context, paths []string) error {
	ctx, cancel := context.WithTimeout(ctx, r.Node.Settings.Timeout)
	defer cancel()
	// Every run takes them in the same order, so that no two wait for each other.
	for _, path := range slices.Sorted(slices.Values(paths)) {
		f := &folder{run: r, path: path}
		r.folders = append(r.folders, f)
		if !r.DryRun && !isAbsent(path) {
			if err := f.lock(ctx); err != nil {
				return err
			}
			discardDrafts(path)
			discardDrafts(f.own(""))
		}
		if err := f.readJournal(); err != nil {
			return err
		}
	}
	return nil
}

func (f *folder) lock(ctx context.Context) (err error) {
	if f.locked, err = os.OpenFile(f.path, os.O_RDONLY|unix.O_DIRECTORY, 0); err != nil {
		return err
	}
	for range retry.Attempts(ctx) {
		if err := unix.Flock(int(f.locked.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("flock "+f.path, err)
		}
	}
	return cause.New(cause.LockTimeout, "another install or uninstall still holds the lock on "+f.path).
		WithRemedy("let it finish, and try again")
}

func (r *run) unlock() {
	for _, f := range r.folders {
		f.locked.Close()
	}
}
