package state

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// Every lock is one byte of one file, taken with fcntl. So there are no files to
// clean up, the kernel names the holder, and a child inherits nothing.
const lockFile = "locks"

// ErrBusy means that another process is working on the attachment.
var ErrBusy = errors.New("another call is working on it")

// Lock is one of the node's locks. A process must not take one that it holds.
type Lock struct {
	name   string
	offset int64
}

// NodeLock covers changes to what pods share: their chains, and the fences.
var NodeLock = Lock{name: "the node lock"}

// ChainedLock keeps two repairs from both restoring another plugin's rules.
var ChainedLock = Lock{name: "the lock of other plugins' rules", offset: offsetOf("chained")}

// LockOf returns the lock of the key's rules and files. A container's
// networks share it, because a rule may not say which network it is for. A
// wrapped plugin has its own, because that plugin may be portmap-shim.
func LockOf(k Key) Lock {
	return Lock{name: fmt.Sprintf("the lock of container %q", k.Container), offset: offsetOf(k.Container + "\x00" + k.Delegate)}
}

// writeLock covers a file's draft. A DEL saves its teardown before it has the
// key's lock, so two processes can write one file at once.
func writeLock(name string) Lock { return Lock{name: name, offset: offsetOf(name)} }

func offsetOf(subject string) int64 {
	hash := fnv.New64a()
	hash.Write([]byte(subject))
	return 1 + int64(hash.Sum64()>>2)
}

// lockForWriting gives up on a holder that has stopped: a file at risk is better than a call that hangs.
func (d *Dir) lockForWriting(name string) (unlock func()) {
	if unlock, ok := d.TryLock(writeLock(name)); ok {
		return unlock
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if unlock, err := d.Lock(ctx, writeLock(name)); err == nil {
		return unlock
	}
	return func() {}
}

// lockFiles has the descriptor of each lock file by its inode. None is ever closed,
// because that would release every lock of the process.
var lockFiles sync.Map

func (d *Dir) openLocks() (fd int, err error) {
	if d.run.err != nil {
		return 0, d.run.err
	}
	stat, _ := d.run.stat(lockFile) // the open says what is wrong
	if known, isOpen := lockFiles.Load(stat.Ino); isOpen {
		return known.(int), nil
	}
	flags := unix.O_RDWR | unix.O_CLOEXEC | unix.O_NOFOLLOW
	if d.access == ReadWrite {
		flags |= unix.O_CREAT
	}
	if fd, err = unix.Openat(d.run.fd(), lockFile, flags, 0o600); err != nil {
		return 0, d.run.failure("open", lockFile, err)
	}
	if unix.Fstat(fd, &stat) == nil {
		lockFiles.Store(stat.Ino, fd)
	}
	return fd, nil
}

func (d *Dir) control(lock Lock, command int, kind int16) (region unix.Flock_t, err error) {
	region = unix.Flock_t{Type: kind, Start: lock.offset, Len: 1}
	if d.locks == 0 {
		d.locks, err = d.openLocks()
	}
	if err == nil {
		err = unix.FcntlFlock(uintptr(d.locks), command, &region)
	}
	return region, err
}

// TryLock takes a lock unless another process holds it. If the lock file cannot
// be used, it warns and lets the caller go on.
func (d *Dir) TryLock(lock Lock) (unlock func(), ok bool) {
	switch _, err := d.control(lock, unix.F_SETLK, unix.F_WRLCK); {
	case errors.Is(err, unix.EAGAIN):
		return nil, false
	case err != nil:
		d.warnOnce("going on without locks", cause.Wrap(cause.StaleState, err).WithRemedy("make "+RunDir+" writable"))
		return func() {}, true
	}
	return func() { _, _ = d.control(lock, unix.F_SETLK, unix.F_UNLCK) }, true
}

// Lock is TryLock until ctx ends.
func (d *Dir) Lock(ctx context.Context, lock Lock) (unlock func(), err error) {
	began := time.Now()
	for range retry.Attempts(ctx) {
		if unlock, ok := d.TryLock(lock); ok {
			return unlock, nil
		}
	}
	region, _ := d.control(lock, unix.F_GETLK, unix.F_WRLCK)
	return nil, cause.New(cause.LockTimeout, fmt.Sprintf("%s in %s/%s was still held by %s after %s",
		lock.name, RunDir, lockFile, proc.Describe(int(region.Pid)), time.Since(began).Round(100*time.Millisecond)))
}

// Busy reports whether another process holds the lock now.
func (d *Dir) Busy(lock Lock) bool {
	region, err := d.control(lock, unix.F_GETLK, unix.F_WRLCK)
	return err == nil && region.Type != unix.F_UNLCK
}
