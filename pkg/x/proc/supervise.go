package proc

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// Supervise calls work in a mount namespace, and kills the programs that it
// starts there once ctx has ended. It is for a library that takes no context,
// such as go-iptables. If work does not return even then, it is left behind.
// A panic in work is raised in the caller.
func Supervise(ctx context.Context, namespace mountns.Namespace, work func() error) error {
	var err error
	ended := make(chan any, 1)
	go func() {
		defer func() { ended <- recover() }()
		err = namespace.Do(func() error {
			runtime.LockOSThread() // the kernel lists a child under the thread that started it
			defer runtime.UnlockOSThread()
			defer killChildrenAfter(ctx)()
			return work()
		})
	}()
	var bug any
	select {
	case bug = <-ended:
	case <-ctx.Done():
		select {
		case bug = <-ended:
		case <-time.After(killWait):
			return ctx.Err()
		}
	}
	if bug != nil {
		panic(bug)
	}
	return err
}

// killWait is how long a killed program gets to end.
const killWait = 100 * time.Millisecond

// killChildrenAfter kills every program that the calling thread starts, from the
// end of ctx until stop is called. It reads /proc from another goroutine,
// because the caller may be in a namespace that has none.
func killChildrenAfter(ctx context.Context) (stop func()) {
	thread := strconv.Itoa(unix.Gettid())
	watching, cancel := context.WithCancel(context.Background())
	started, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		earlier := children(os.Getpid(), thread) // other goroutines have run on this thread
		close(started)
		select {
		case <-watching.Done():
			return
		case <-ctx.Done():
		}
		for range retry.Attempts(watching) {
			for _, pid := range children(os.Getpid(), thread) {
				if !slices.Contains(earlier, pid) {
					killTree(pid)
				}
			}
		}
	}()
	<-started
	return func() {
		cancel()
		<-stopped
	}
}

// killTree stops each process first, so that it cannot start another unseen.
func killTree(pid int) {
	_ = unix.Kill(pid, unix.SIGSTOP) // it may have ended
	for _, child := range children(pid, "*") {
		killTree(child)
	}
	_ = unix.Kill(pid, unix.SIGKILL)
}

// children lists what those threads of a process whose IDs match a pattern have started.
func children(pid int, threads string) (pids []int) {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil // this /proc numbers the processes of another PID namespace
	}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/%s/children", pid, threads))
	for _, list := range lists {
		text, _ := os.ReadFile(list) // the thread may have ended
		for word := range strings.FieldsSeq(string(text)) {
			if child, err := strconv.Atoi(word); err == nil {
				pids = append(pids, child)
			}
		}
	}
	return pids
}
