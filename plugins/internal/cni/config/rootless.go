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

// defaultDirs are the system's, unless a rootless runtime may not write to them. They are
// looked up once, since /var/log may hang.
var defaultDirs = sync.OnceValues(func() (data, log string) {
	const systemLog = "/var/log/portmap-shim"
	data, log = state.DefaultDataDir, systemLog
	home := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(home) {
		home = filepath.Join(os.Getenv("HOME"), ".local/state")
	}
	// To the root of a user namespace, the machine's files belong to nobody.
	isRootless := os.Geteuid() == 0 && machineRoot() != 0
	if !isRootless || !filepath.IsAbs(home) {
		return data, log
	}
	if isForbidden(data) {
		data = filepath.Join(home, "portmap-shim/data")
	}
	var forbidden bool
	if !logging.Within(logging.FileWait/2, func() { forbidden = isForbidden(systemLog) }) || forbidden {
		log = filepath.Join(home, "portmap-shim")
	}
	return data, log
})

// isForbidden reports whether permissions keep this process from making or filling a folder.
func isForbidden(folder string) bool {
	err := unix.Access(folder, unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) {
		return isForbidden(filepath.Dir(folder))
	}
	return errors.Is(err, fs.ErrPermission)
}
