package xtables

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// Lock is the state of the lock file that iptables-legacy takes.
type Lock struct {
	Path string
	// File is nil if the file does not exist.
	File fs.FileInfo
	Held bool
	// Holder reads "PID 812 (kube-proxy)".
	Holder string
}

func lockPath(namespace mountns.Namespace) string {
	if path := os.Getenv("XTABLES_LOCKFILE"); path != "" && namespace == mountns.Here() {
		return path
	}
	return "/run/xtables.lock"
}

func openLock(namespace mountns.Namespace, flags int) (file *os.File, err error) {
	err = namespace.Do(func() error {
		file, err = os.OpenFile(lockPath(namespace), flags, 0o600)
		return err
	})
	return file, err
}

// InspectLock looks at the lock file of a mount namespace.
func InspectLock(namespace mountns.Namespace) Lock {
	lock := Lock{Path: lockPath(namespace)}
	file, err := openLock(namespace, os.O_RDONLY)
	if err != nil {
		return lock
	}
	defer file.Close()
	if lock.File, err = file.Stat(); err != nil {
		return lock
	}
	// /proc/locks leaves out holders in other PID namespaces. Only trying the lock shows those.
	pid := flockHolder(lock.File)
	if lock.Held = pid != 0 || unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil; lock.Held {
		lock.Holder = proc.Describe(pid)
	}
	return lock
}

// flockHolder reads lines like "1: FLOCK ADVISORY WRITE 812 00:19:533 0 EOF".
func flockHolder(file fs.FileInfo) (pid int) {
	stat := file.Sys().(*syscall.Stat_t)
	device := uint64(stat.Dev) //nolint:unconvert // it has 32 bits on MIPS
	identity := fmt.Sprintf("%02x:%02x:%d", unix.Major(device), unix.Minor(device), stat.Ino)
	locks, _ := os.ReadFile("/proc/locks")
	for line := range strings.Lines(string(locks)) {
		if fields := strings.Fields(line); len(fields) > 5 && fields[1] == "FLOCK" && fields[5] == identity {
			pid, _ = strconv.Atoi(fields[4])
			break
		}
	}
	return pid
}

// wouldWait tries the lock, because InspectLock reads /proc/locks, which takes 10 ms.
func (c *candidate) wouldWait() bool {
	if c.Mode != Legacy {
		return false
	}
	release, free := tryLock(c.Binary)
	if free {
		release()
	}
	return !free
}

// tryLock passes over a lock that cannot be had at all: without it, an old
// iptables-restore runs as it always has.
func tryLock(b Binary) (release func(), ok bool) {
	file, err := openLock(b.Namespace, os.O_RDONLY|os.O_CREATE)
	socket := -1
	release = func() {
		file.Close()
		unix.Close(socket)
	}
	ok = err != nil || unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
	// Before 1.6.0 the lock is an abstract socket, unless a distribution brought the file in early.
	if ok && !b.Version.atLeast(1, 6, 0) {
		socket, _ = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		ok = !errors.Is(unix.Bind(socket, &unix.SockaddrUnix{Name: "@xtables"}), unix.EADDRINUSE)
	}
	if !ok {
		release()
	}
	return release, ok
}
