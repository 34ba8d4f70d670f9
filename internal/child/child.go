// Package child runs a program so that it cannot outlast its deadline or this process.
package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// stderrLimit keeps a program that loops on an error from filling the memory.
const stderrLimit = 16 << 10

// Command is a program to run.
type Command struct {
	// Path is used as it is; PATH is not searched.
	Path  string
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

// Run runs the program to its end. The error is ctx's if that ended it, or else
// says why it could not start.
func Run(ctx context.Context, command Command) (Result, error) {
	// The kernel sends Pdeathsig when the forking thread ends, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var stdout bytes.Buffer
	var stderr head
	cmd := exec.CommandContext(ctx, command.Path, command.Args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = command.Env, bytes.NewReader(command.Stdin), &stdout, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second // for pipes that a grandchild keeps open

	err := cmd.Run()
	if cmd.ProcessState == nil {
		return Result{}, err
	}
	if errors.Is(err, exec.ErrWaitDelay) {
		_ = cmd.Cancel() // the group may be empty by now
	}
	result := Result{Stdout: stdout.Bytes(), Stderr: stderr, Status: cmd.ProcessState.ExitCode()}
	if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		result.Status = 128 + int(status.Signal())
		return result, ctx.Err()
	}
	return result, nil
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), stderrLimit-len(*h))]...)
	return len(p), nil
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
		return fmt.Sprintf("PID %d (%s)", pid, strings.TrimSpace(string(name)))
	}
}
