package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// orInUserState returns a system folder, unless a rootless runtime may not write
// there. It then returns a folder below the user's own state folder.
func orInUserState(folder, below string) string {
	if !isRootless() || !isForbidden(folder) {
		return folder
	}
	home := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(home) {
		home = filepath.Join(os.Getenv("HOME"), ".local/state")
	}
	if !filepath.IsAbs(home) {
		return folder
	}
	return filepath.Join(home, "portmap-shim", below)
}

// isRootless reports whether this is the root of a user namespace, to whom the machine's files belong to nobody.
func isRootless() bool {
	root, err := os.Stat("/")
	return err == nil && os.Geteuid() == 0 && root.Sys().(*syscall.Stat_t).Uid != 0
}

// isForbidden reports whether permissions keep this process from making or filling a folder.
func isForbidden(folder string) bool {
	err := unix.Access(folder, unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) {
		return isForbidden(filepath.Dir(folder))
	}
	return errors.Is(err, fs.ErrPermission)
}
