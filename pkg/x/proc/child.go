// Package proc runs a program so that neither it nor its children outlast their
// deadline or this process, which os/exec promises for neither.
//
// It is shared with the plugins, and has no compatibility promise.
package proc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Command is a program to run.
type Command struct {
	// Path is used as it is; PATH is not searched.
	Path string
	// File, if set, is run in its place, under Path as its name.
	File string
	Args []string
	// In Env, the last value of a name counts.
	Env   []string
	Stdin []byte
}

// Result is what a program printed, and how it ended.
type Result struct {
	Stdout, Stderr []byte
	// Status is the exit status, or 128 plus the number of the signal that ended it.
	Status int
}

// Run runs the program to its end, and then ends what it left running. The error
// is ctx's if that ended it, or else says why it could not start.
//
// All three streams are pipes. SELinux gives a confined program /dev/null in place
// of a file that it may not use, and iptables-restore succeeds on no input.
func Run(ctx context.Context, command Command) (Result, error) {
	// The kernel sends Pdeathsig when the forking thread ends, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	var pipes pipes
	defer pipes.close()
	files, err := pipes.open()
	if err != nil {
		return Result{}, err
	}
	// os/exec would add a trial fork and three goroutines, which take as long as iptables itself.
	path := cmp.Or(command.File, command.Path)
	pid, err := syscall.ForkExec(path, append([]string{command.Path}, command.Args...), &syscall.ProcAttr{
		Env: (&exec.Cmd{Env: append([]string{}, command.Env...)}).Environ(), Files: files,
		Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
	})
	if err != nil {
		return Result{}, &fs.PathError{Op: "fork/exec", Path: path, Err: err}
	}
	// The input comes second, so that a group that could survive this process has no rules to write.
	killGroupOnClose(pipes.child[lifeline], pid)

	killed := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		killGroup(pid)
		close(killed)
	})
	var result Result
	result.Stdout, result.Stderr = pipes.exchange(command.Stdin, pid)
	for !hasEnded(pid, 0) {
		continue // a signal cut the wait short
	}
	if !spare() {
		<-killed
	}
	// The child is reaped last, so that its number is not another group's when that is killed.
	killGroup(pid)
	var status syscall.WaitStatus
	_, _ = syscall.Wait4(pid, &status, 0, nil) // it has ended, so this cannot wait or fail
	if result.Status = Status(status); status.Signaled() {
		return result, ctx.Err()
	}
	return result, nil
}

func killGroup(pid int) { _ = unix.Kill(-pid, unix.SIGKILL) } // the group may be empty

func hasEnded(pid, flags int) bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOWAIT|flags, nil)
	return info.Signo != 0 || err != nil && !errors.Is(err, unix.EINTR)
}

// killGroupOnClose has the kernel kill a process group when the other end of a
// pipe closes, as it does however this process ends. Pdeathsig reaches only the
// child, and the iptables that a script has started would go on waiting for the
// lock, to write rules that nobody wants any more.
func killGroupOnClose(pipe, group int) {
	for _, setting := range [][2]int{
		{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC},
	} {
		_, _ = unix.FcntlInt(uintptr(pipe), setting[0], setting[1]) // Pdeathsig still holds
	}
}

// HasCapability reports whether a capability, such as unix.CAP_NET_RAW, is in effect.
func HasCapability(number int) bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil {
		return true // the work itself will tell
	}
	return sets[number/32].Effective&(1<<(number%32)) != 0
}

// Describe names any process for a message: "PID 812 (kube-proxy)".
func Describe(pid int) string {
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	switch {
	case pid <= 0:
		return "a process in another PID namespace"
	case err != nil:
		return fmt.Sprintf("a child of PID %d", pid)
	default:
		return fmt.Sprintf("PID %d (%s)", pid, bytes.TrimSpace(name))
	}
}

// Status is the exit status, or 128 plus the number of the signal that ended the program.
func Status(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
