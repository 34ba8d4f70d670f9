// Package proc runs a program so that it cannot outlast its deadline or this process.
package proc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// stderrLimit keeps a program that loops on an error from filling the memory.
const stderrLimit = 16 << 10

// Command is a program to run.
type Command struct {
	// Path is used as it is; PATH is not searched.
	Path string
	// File, if set, is run in its place, under Path as its name.
	File  string
	Args  []string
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
// It does without os/exec, whose goroutines and trial fork add a tenth to a
// plugin's whole run, and which kills no group after a normal exit.
func Run(ctx context.Context, command Command) (Result, error) {
	// The kernel sends Pdeathsig when the forking thread ends, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	if err := ctx.Err(); err != nil {
		return Result{}, err
	}
	stdin, err := memoryFile(command.Stdin)
	if err != nil {
		return Result{}, err
	}
	defer stdin.Close()
	stdout, err := memoryFile(nil)
	if err != nil {
		return Result{}, err
	}
	defer stdout.Close()
	var stderr, lifeline [2]int
	if err := unix.Pipe2(lifeline[:], unix.O_CLOEXEC); err != nil {
		return Result{}, err
	}
	defer unix.Close(lifeline[0])
	defer unix.Close(lifeline[1])
	if err := unix.Pipe2(stderr[:], unix.O_CLOEXEC); err != nil {
		return Result{}, err
	}
	defer unix.Close(stderr[0])

	files := []uintptr{stdin.Fd(), stdout.Fd(), uintptr(stderr[1]), uintptr(lifeline[0])}
	pid, err := syscall.ForkExec(cmp.Or(command.File, command.Path), append([]string{command.Path}, command.Args...), &syscall.ProcAttr{
		Env: command.Env, Files: files, Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
	})
	unix.Close(stderr[1])
	if err != nil {
		return Result{}, &fs.PathError{Op: "exec", Path: command.Path, Err: err}
	}

	process(pid).tieTo(lifeline[0])
	said, status := process(pid).finish(ctx, stderr[0])
	result := Result{Stderr: said, Status: status.ExitStatus()}
	if size, _ := stdout.Seek(0, io.SeekEnd); size > 0 {
		result.Stdout = make([]byte, size)
		_, err = stdout.ReadAt(result.Stdout, 0)
	}
	if status.Signaled() {
		result.Status, err = 128+int(status.Signal()), ctx.Err()
	}
	return result, err
}

func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("stream", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "stream")
	if _, err := file.WriteAt(content, 0); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// process is a child that leads its own group.
type process int

// tieTo has the kernel kill the whole group when this process ends, however it
// does. Pdeathsig reaches only the child, and the iptables that a script has
// started would go on waiting for the lock, to write rules that nobody wants any
// more. The group inherits a pipe's read end, whose "ready" signal is SIGKILL;
// it becomes ready when the write end, which only this process has, is closed.
func (p process) tieTo(pipe int) {
	for _, setting := range [][2]int{{unix.F_SETOWN, -int(p)}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
		_, _ = unix.FcntlInt(uintptr(pipe), setting[0], setting[1]) // Pdeathsig still holds
	}
}

// finish reaps the child last, so that its number cannot be another group's when that is killed.
func (p process) finish(ctx context.Context, stderr int) (said []byte, status unix.WaitStatus) {
	killed := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		p.killGroup()
		close(killed)
	})
	said = p.listen(stderr)
	for !p.hasEnded(0) {
		continue // a signal cut the wait short
	}
	if !spare() {
		<-killed
	}
	p.killGroup()
	_, _ = unix.Wait4(int(p), &status, 0, nil) // it has ended, so this cannot wait or fail
	return said, status
}

func (p process) killGroup() { _ = unix.Kill(-int(p), unix.SIGKILL) } // it may be empty

func (p process) hasEnded(flags int) bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, int(p), &info, unix.WEXITED|unix.WNOWAIT|flags, nil)
	return info.Signo != 0 || err != nil && !errors.Is(err, unix.EINTR)
}

// listen reads until the pipe closes, or the child has ended and left it to a grandchild.
func (p process) listen(pipe int) (said []byte) {
	const pollMilliseconds = 50
	var buffer [1024]byte
	for ended := false; ; ended = p.hasEnded(unix.WNOHANG) {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(pipe), Events: unix.POLLIN}}, pollMilliseconds)
		if ended && (ready == 0 || len(said) == stderrLimit) {
			return said
		}
		if ready > 0 {
			size, _ := unix.Read(pipe, buffer[:])
			if size <= 0 {
				return said
			}
			said = append(said, buffer[:min(size, stderrLimit-len(said))]...)
		}
		if ended {
			p.killGroup()
		}
	}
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
func Status(state *os.ProcessState) int {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}
