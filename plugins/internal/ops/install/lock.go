package install

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// lock waits for other runs to end. The locks are on the folders themselves,
// which a container shares with the host if it can install at all.
func (r *run) lock(ctx context.Context, layouts []layout.Layout, binDirs []string) error {
	if r.DryRun {
		return nil
	}
	var confDirs []string
	for _, l := range layouts {
		confDirs = append(confDirs, l.ConfDir)
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout())
	defer cancel()
	// Every run takes them in the same order, so that no two wait for each other.
	for _, dir := range slices.Concat(slices.Sorted(slices.Values(binDirs)), slices.Sorted(slices.Values(confDirs))) {
		if err := r.lockDir(ctx, dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (r *run) lockDir(ctx context.Context, dir string) error {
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
		WithRemedy("let it finish, and try again")
}

func (r *run) unlock() {
	for _, folder := range r.locks {
		folder.Close()
	}
}
