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
// A panic in work becomes the error.
func Supervise(ctx context.Context, namespace mountns.Namespace, work func() error) error {
	ended := make(chan error, 1)
	go func() {
		defer func() {
			if bug := recover(); bug != nil {
				ended <- fmt.Errorf("panic: %v", bug)
			}
		}()
		ended <- namespace.Do(func() error {
			runtime.LockOSThread() // the kernel lists a child under the thread that started it
			defer runtime.UnlockOSThread()
			defer killChildrenAfter(ctx)()
			return work()
		})
	}()
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-ended:
		return err
	case <-time.After(100 * time.Millisecond): // for the killed programs to end
		return ctx.Err()
	}
}

// killChildrenAfter kills every program that the calling thread starts, from the
// end of ctx until stop is called. It reads /proc from other goroutines,
// because the caller may be in a namespace that has none.
func killChildrenAfter(ctx context.Context) (stop func()) {
	thread, listed := strconv.Itoa(unix.Gettid()), make(chan []int)
	go func() { listed <- children(os.Getpid(), thread) }()
	earlier := <-listed // other goroutines have run on this thread
	watching, cancel := context.WithCancel(context.Background())
	stopKiller := context.AfterFunc(ctx, func() {
		defer close(listed)
		for range retry.Attempts(watching) {
			for _, pid := range children(os.Getpid(), thread) {
				if !slices.Contains(earlier, pid) {
					killTree(pid)
				}
			}
		}
	})
	return func() {
		if cancel(); !stopKiller() {
			<-listed
		}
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
