package testbed

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	systemPath = "/usr/sbin:/usr/bin:/sbin:/bin"
	// hangLimit ends a program that would otherwise hang the test.
	hangLimit = 5 * time.Minute
)

// Process is a program that was started on the node.
type Process struct {
	node           *Node
	cmd            *exec.Cmd
	release        context.CancelFunc
	stdout, stderr bytes.Buffer
	began          time.Time
}

// Reply is how a program ended.
type Reply struct {
	node    *Node
	command string
	// Exit is the exit status; -1 after a signal.
	Exit           int
	Stdout, Stderr string
	// Took and PeakBytes, which covers the children too, are for benchmarks.
	Took      time.Duration
	PeakBytes int64
}

// CNIError is what a failed plugin prints.
type CNIError struct {
	Code uint
	Msg  string
}

// Command runs portmap-shim as the operator's tool.
func (n *Node) Command(words ...string) Reply {
	n.Helper()
	return n.Exec(append([]string{Shim}, words...))
}

// Exec runs a program to its end. Of the options, Env, Stdin and Via apply.
func (n *Node) Exec(words []string, options ...Option) Reply {
	n.Helper()
	return n.Spawn(words, options...).Wait()
}

// Spawn starts a program.
func (n *Node) Spawn(words []string, options ...Option) *Process {
	n.Helper()
	var c call
	c.take(options)
	return n.spawn(words, c)
}

func (n *Node) spawn(words []string, c call) *Process {
	n.Helper()
	words = slices.Concat(c.via, words)
	ctx, release := context.WithTimeout(context.Background(), hangLimit)
	p := &Process{node: n, release: release, cmd: exec.CommandContext(ctx, words[0], words[1:]...)}
	p.cmd.Env = append([]string{"PATH=" + systemPath}, c.env...)
	p.cmd.Dir = "/"
	if c.stdin != nil {
		p.cmd.Stdin = strings.NewReader(*c.stdin)
	}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.WaitDelay = time.Second
	p.began = time.Now()
	n.Must(p.cmd.Start())
	return p
}

// PID is the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Kill ends the process with SIGKILL, if it still runs, and waits for it.
func (p *Process) Kill() Reply {
	p.SendKill()
	return p.Wait()
}

// SendKill is Kill without the wait.
func (p *Process) SendKill() { _ = p.cmd.Process.Kill() }

// Wait waits for the process to end.
func (p *Process) Wait() Reply {
	defer p.release()
	_ = p.cmd.Wait() // the exit status says it all
	return Reply{
		node:      p.node,
		command:   strings.Join(p.cmd.Args, " "),
		Exit:      p.cmd.ProcessState.ExitCode(),
		Stdout:    p.stdout.String(),
		Stderr:    p.stderr.String(),
		Took:      time.Since(p.began),
		PeakBytes: int64(p.cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) << 10, //nolint:unconvert // it has 32 bits on 386
	}
}

func (r Reply) String() string {
	return fmt.Sprintf("%s: exit %d\nstdout: %.4000s\nstderr: %.4000s", r.command, r.Exit, r.Stdout, r.Stderr)
}

// OK ends the story unless the program exited 0.
func (r Reply) OK() Reply {
	r.node.Helper()
	if r.Exit != 0 {
		r.node.Fatal(r)
	}
	return r
}

// Refused ends the story unless the plugin failed with the CNI code and a
// message that has all the parts.
func (r Reply) Refused(code uint, parts ...string) {
	r.node.Helper()
	if r.Exit != 1 {
		r.node.Fatalf("want CNI error %d from %s", code, r)
	}
	failure := Decode[CNIError](r.node, r.Stdout)
	if failure.Code != code {
		r.node.Fatalf("want CNI error %d from %s", code, r)
	}
	r.node.Contains(failure.Msg, parts...)
}
