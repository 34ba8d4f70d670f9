package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// CheckPaths checks the paths that a network's configuration names. That may come from
// a tenant, and we run programs under hostRoot and replay what is in dataDir, as
// root. Even with an error the settings are usable: a bad path has its default.
func CheckPaths(s Settings) (Settings, error) {
	defaults := Defaults()
	var failures []error
	check := func(key string, path *string, fallback string, problem error) {
		if problem != nil {
			failures = append(failures, cause.New(cause.InvalidConfig, fmt.Sprintf("%s %q: %v", key, *path, problem)).
				WithRemedy("name a path that only root can change, or remove the key"))
			*path = fallback
		}
	}
	if s.HostRoot != "" {
		info, problem := os.Stat(s.HostRoot)
		if problem != nil || !info.IsDir() {
			problem = errors.New("there is no such folder")
		} else {
			problem = checkOwner(s.HostRoot, true)
		}
		check("hostRoot", &s.HostRoot, "", problem)
	}
	if s.DataDir != defaults.DataDir {
		check("dataDir", &s.DataDir, defaults.DataDir, checkOwnerOn(s.Host(), s.DataDir))
	}
	if s.LogFile != defaults.LogFile {
		host, path, problem := s.Host(), s.LogFile, error(nil)
		if logging.Within(logging.FileWait, func() { problem = checkOwnerOn(host, path) }) {
			check("logFile", &s.LogFile, defaults.LogFile, problem)
		} else {
			s.LogFile = "" // its disk hangs
		}
	}
	return s, errors.Join(failures...)
}

// checkOwnerOn finds no fault with a host that cannot be entered, which gets no files either.
func checkOwnerOn(host mountns.Namespace, path string) (problem error) {
	_ = host.Do(func() error {
		problem = checkOwner(path, true)
		return nil
	})
	return problem
}

// checkOwner returns an error if anybody else could change what the path leads
// to. Strictness is for the folder that we would write in; those above it may be
// open to their group, as /var/log often is, or sticky, as /tmp is.
func checkOwner(path string, strict bool) error {
	for ; ; path = filepath.Dir(path) {
		if info, err := os.Lstat(path); err == nil {
			mode := info.Mode()
			switch {
			case !isTrusted(ownerOf(info)):
				return fmt.Errorf("%q belongs to user %d, and must belong to root", path, ownerOf(info))
			case mode&fs.ModeSymlink != 0:
				target, err := follow(path)
				if err == nil {
					err = checkOwner(target, strict)
				}
				if err != nil {
					return err
				}
			case strict && mode&0o022 != 0, mode&0o002 != 0 && mode&fs.ModeSticky == 0:
				return fmt.Errorf("%q has mode %04o, and must be writable by its owner alone", path, mode.Perm())
			}
			strict = strict && mode.IsRegular()
		}
		if path == "/" {
			return nil
		}
	}
}

// follow takes one step only, since a link on the way may be somebody else's.
func follow(link string) (string, error) {
	if _, err := os.Stat(link); err != nil {
		return "", fmt.Errorf("%q is a link that leads nowhere", link)
	}
	folder, _ := filepath.EvalSymlinks(filepath.Dir(link))
	// A link such as /proc/PID/root reads "/", and leads into that process's container.
	var system unix.Statfs_t
	if unix.Statfs(folder, &system) == nil && system.Type == unix.PROC_SUPER_MAGIC && link != "/proc/1/root" {
		return "", fmt.Errorf("%q leads into the files of another process than PID 1", link)
	}
	target, _ := os.Readlink(link)
	if !filepath.IsAbs(target) {
		target = filepath.Join(folder, target)
	}
	return filepath.Clean(target), nil
}

func ownerOf(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

func isTrusted(user int) bool { return user == 0 || user == os.Geteuid() || user == machineRoot() }

// machineRoot is the owner of "/". In a user namespace, the machine's root has another number than 0.
func machineRoot() int {
	if root, err := os.Stat("/"); err == nil {
		return ownerOf(root)
	}
	return 0
}

// Host returns the mount namespace that the settings mean by the host.
func (s Settings) Host() mountns.Namespace {
	if s.HostRoot != "" {
		return mountns.Root(s.HostRoot)
	}
	return mountns.Host()
}
