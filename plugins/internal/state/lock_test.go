package state

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// hold takes a lock as another process would. One that belongs to an open file
// shuts out even the process that has the file.
func hold(n *testbed.Node, lock Lock) (release func()) {
	file, err := os.OpenFile(RunDir+"/"+lockFile, os.O_RDWR|os.O_CREATE, 0o600)
	n.Must(err)
	n.Must(unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: lock.offset, Len: 1}))
	return func() { file.Close() }
}

func TestAContainersNetworksShareALockAndNothingElseDoes(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		dir, _ := open(n, ReadWrite)
		defer hold(n, LockOf(web))()
		for lock, want := range map[Lock]bool{
			LockOf(web): true, LockOf(keyOf("other", "web", "eth1", "")): true,
			LockOf(db): false, LockOf(keyOf("pods", "web", "eth0", "bridge")): false, NodeLock: false, writeLock(fileName(web)): false,
		} {
			testbed.Equal(n, lock.name+" is busy", dir.Busy(lock), want)
		}
	})
}

func TestALockIsWaitedForUntilTheDeadline(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		dir, _ := open(n, ReadWrite)
		release := hold(n, NodeLock)
		ctx, cancel := context.WithTimeout(n.Context(), 50*time.Millisecond)
		defer cancel()
		_, err := dir.Lock(ctx, NodeLock)
		n.Contains(fmt.Sprint(err), "lock-timeout: the node lock in /run/portmap-shim/locks was still held")

		time.AfterFunc(50*time.Millisecond, release)
		unlock, err := dir.Lock(n.Context(), NodeLock)
		n.Must(err)
		unlock()
		hold(n, NodeLock)()
	})
}

func TestALockFileThatCannotBeOpenedIsOneWarning(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("mkdir -p " + RunDir + "/" + lockFile)
		dir, warnings := open(n, ReadWrite)
		for _, lock := range []Lock{NodeLock, LockOf(web)} {
			_, err := dir.Lock(n.Context(), lock)
			n.Must(err)
		}
		testbed.Equal(n, "warnings", strings.Count(warnings.String(), "going on without locks"), 1)
	})
}

func TestALockOutlastsAnotherDirOfTheProcess(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		dir, _ := open(n, ReadWrite)
		unlock, _ := dir.TryLock(NodeLock)
		defer unlock()
		other, _ := open(n, ReadOnly)
		other.Busy(LockOf(web))
		other.Close()
		n.Contains(n.Sh("cat /proc/locks"), "POSIX")
	})
}
