package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// defaultLogDir is looked up once, since /var/log may hang.
var defaultLogDir = sync.OnceValue(func() string {
	const system = "/var/log/portmap-shim"
	var forbidden bool
	if isRootless() && (!logging.Within(logging.FileWait/2, func() { forbidden = isForbidden(system) }) || forbidden) {
		return inUserState("", system)
	}
	return system
})

func defaultDataDir() string {
	if isRootless() && isForbidden(state.DefaultDataDir) {
		return inUserState("data", state.DefaultDataDir)
	}
	return state.DefaultDataDir
}

// inUserState returns a folder below the user's own state folder, or the fallback if the user has none.
func inUserState(below, fallback string) string {
	home := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(home) {
		home = filepath.Join(os.Getenv("HOME"), ".local/state")
	}
	if !filepath.IsAbs(home) {
		return fallback
	}
	return filepath.Join(home, "portmap-shim", below)
}

// isRootless reports whether this is the root of a user namespace, to whom the machine's files belong to nobody.
func isRootless() bool {
	return os.Geteuid() == 0 && machineRoot() != 0
}

// isForbidden reports whether permissions keep this process from making or filling a folder.
func isForbidden(folder string) bool {
	err := unix.Access(folder, unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) {
		return isForbidden(filepath.Dir(folder))
	}
	return errors.Is(err, fs.ErrPermission)
}
