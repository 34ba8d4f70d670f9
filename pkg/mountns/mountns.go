// Package mountns runs a function in another mount namespace, or under another
// root, with no helper program and no cgo. Files that the function opens and
// programs that it starts are those of that place. No other kind of namespace
// is entered.
package mountns

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Namespace is a view of the file system. The zero value is this process's own.
type Namespace struct {
	pid  int
	root string
}

// Here is this process's own view.
func Here() Namespace { return Namespace{} }

// OfProcess is the mount namespace of a process.
func OfProcess(pid int) Namespace { return Namespace{pid: pid} }

// Root is the view from inside a folder, as after chroot.
func Root(dir string) Namespace { return Namespace{root: dir} }

// Host returns PID 1's mount namespace. It returns Here if that is this
// process's own, or if this process may not enter it.
func Host() Namespace {
	host := OfProcess(1)
	theirs, err := os.Stat(host.file())
	if err != nil {
		return Here()
	}
	ours, err := os.Stat("/proc/self/ns/mnt")
	if err != nil || os.SameFile(ours, theirs) {
		return Here()
	}
	// A shortage passes, and must not send this call to another iptables and another lock.
	if err := host.Do(func() error { return nil }); err != nil && !cause.Is(err, cause.ResourceExhausted) {
		return Here()
	}
	return host
}

// String names the place for a message.
func (n Namespace) String() string {
	switch {
	case n.root != "":
		return "root " + n.root
	case n.pid == 1:
		return "host"
	case n.pid != 0:
		return fmt.Sprintf("PID %d", n.pid)
	default:
		return "here"
	}
}

// Dir is the path at which this process sees the place's root without entering
// it. Absolute symbolic links below that path lead back out of the place.
func (n Namespace) Dir() string {
	switch {
	case n.root != "":
		return n.root
	case n.pid != 0:
		return fmt.Sprintf("/proc/%d/root", n.pid)
	default:
		return "/"
	}
}

func (n Namespace) file() string { return fmt.Sprintf("/proc/%d/ns/mnt", n.pid) }

// Do calls f in the place, and returns its error. Only f's own goroutine is
// there: goroutines that it starts are not, and f must not call Do. Files that
// it opens stay usable anywhere. A panic in f is raised in the caller.
func (n Namespace) Do(f func() error) error {
	if n == Here() {
		return f()
	}
	var err error
	ended := make(chan any)
	go func() {
		defer func() { ended <- recover() }()
		err = n.onDisposableThread(f)
	}()
	if bug := <-ended; bug != nil {
		panic(bug)
	}
	return err
}

// onDisposableThread never unlocks the thread that it moves, so the runtime
// ends that thread with the goroutine.
func (n Namespace) onDisposableThread(f func() error) error {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// The main thread cannot end, and /proc/self shows its view. Keep it
		// busy while another thread does the work.
		defer runtime.UnlockOSThread()
		return n.Do(f)
	}
	if err := n.enter(); err != nil {
		return err
	}
	return f()
}

func (n Namespace) enter() error {
	// Threads share their root and working folder until told otherwise.
	err := unix.Unshare(unix.CLONE_FS)
	needs := "CAP_SYS_CHROOT"
	switch {
	case os.IsPermission(err): // this call needs no capability
		return cause.Wrap(cause.PermissionDenied, fmt.Errorf("entering %s needs unshare(2), which a seccomp filter forbids: %w", n, err)).
			WithRemedy("allow that call, as seccompProfile Unconfined does")
	case err != nil:
	case n.root != "":
		if err = unix.Chroot(n.root); err == nil {
			err = unix.Chdir("/")
		}
	default:
		needs = "CAP_SYS_ADMIN, CAP_SYS_CHROOT and CAP_SYS_PTRACE"
		var file *os.File
		if file, err = os.Open(n.file()); err == nil {
			defer file.Close()
			err = unix.Setns(int(file.Fd()), unix.CLONE_NEWNS)
		}
	}
	switch {
	case os.IsPermission(err):
		return cause.Wrap(cause.PermissionDenied, fmt.Errorf("entering %s needs %s: %w", n, needs, err))
	case err != nil:
		return fmt.Errorf("entering %s: %w", n, err)
	}
	return nil
}
