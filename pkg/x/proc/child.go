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
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// stderrLimit keeps a program that loops on an error from filling the memory.
const stderrLimit = 16 << 10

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

	childEnd, ourEnd, err := os.Pipe()
	if err != nil {
		return Result{}, err
	}
	defer childEnd.Close()
	defer ourEnd.Close()

	var stdout bytes.Buffer
	var stderr limitedBuffer
	cmd := exec.CommandContext(ctx, cmp.Or(command.File, command.Path), command.Args...)
	cmd.Path, cmd.Err, cmd.Args[0] = cmd.Args[0], nil, command.Path
	cmd.Env, cmd.ExtraFiles = append([]string{}, command.Env...), []*os.File{childEnd}
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second // for a daemon that has left the group and kept a stream
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return Result{}, err
	}
	// The input comes second, so that a group that could survive this process has no rules to write.
	killGroupOnClose(childEnd, cmd.Process.Pid)
	go func() {
		defer stdin.Close()
		_, _ = stdin.Write(command.Stdin) // a program need not read it all
	}()

	// The child is reaped last, so that its number is not another group's when that is killed.
	for errors.Is(unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) // the group may be empty
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return Result{}, err
	}
	result := Result{Stdout: stdout.Bytes(), Stderr: stderr, Status: Status(cmd.ProcessState)}
	if !cmd.ProcessState.Exited() {
		return result, ctx.Err()
	}
	return result, nil
}

// killGroupOnClose has the kernel kill a process group when the other end of a
// pipe closes, as it does however this process ends. Pdeathsig reaches only the
// child, and the iptables that a script has started would go on waiting for the
// lock, to write rules that nobody wants any more.
func killGroupOnClose(pipe *os.File, group int) {
	for _, setting := range [][2]int{{unix.F_SETOWN, -group}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
		_, _ = unix.FcntlInt(pipe.Fd(), setting[0], setting[1]) // Pdeathsig still holds
	}
}

// limitedBuffer keeps the first stderrLimit bytes.
type limitedBuffer []byte

func (b *limitedBuffer) Write(text []byte) (int, error) {
	*b = append(*b, text[:min(len(text), stderrLimit-len(*b))]...)
	return len(text), nil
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
func Status(state *os.ProcessState) int {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}
