package xtables

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// defaultTimeout bounds a command whose context has no deadline.
const defaultTimeout = time.Minute

// Invocation is a command for iptables. It needs no wait flag.
type Invocation struct {
	Tool  Tool
	Args  []string
	Stdin []byte
	// OwnWait says that Args bound the wait for the lock. The command then gets
	// no flag and no second try.
	OwnWait bool
}

// Result is what a command printed, and its exit status.
type Result struct {
	Stdout, Stderr []byte
	Status         int
}

type noWaitKey struct{}

// WithoutWaiting returns a context under which a busy lock fails a command at once.
func WithoutWaiting(ctx context.Context) context.Context {
	return context.WithValue(ctx, noWaitKey{}, noWaitKey{})
}

func mayWait(ctx context.Context) bool { return ctx.Value(noWaitKey{}) == nil }

// Run gives a command to the best binary of a mode, or to the next if that one
// cannot start. It waits for the lock, and retries contention and shortages,
// until ctx's deadline (a minute if it has none). The command is then killed with
// its process group. It repeats only what committed nothing.
//
// Unless the command exits 0, the error is a [*cause.Error]. The result is that
// of the last try.
func (f *Finder) Run(ctx context.Context, mode Mode, family Family, invocation Invocation) (Result, error) {
	return f.do(ctx, mode, family, invocation, f.runOnce)
}

// attempt is one try of a command with one binary.
type attempt func(context.Context, *candidate, Invocation) (Result, *cause.Error)

// do gives a command to the best binary, and to the next if that one cannot start.
func (f *Finder) do(ctx context.Context, mode Mode, family Family, invocation Invocation, try attempt) (Result, error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	for {
		c, err := f.find(ctx, mode, family)
		if err != nil {
			return Result{}, err
		}
		result, failure := c.repeat(ctx, invocation, try)
		if failure == nil {
			return result, nil
		}
		if f.Cache != nil && cause.Is(failure, cause.BinaryBroken, cause.CommandTimeout) {
			_ = f.Cache.Remove(c.cacheName()) // it need not be there
		}
		// Only a program that failed before it could change anything leaves the command to another binary.
		if failure.Kind != cause.BinaryBroken || result.Status > 127 {
			return result, failure
		}
		c.rejection = failure
	}
}

// repeat tries a command for as long as it meets contention or a shortage.
func (c *candidate) repeat(ctx context.Context, invocation Invocation, try attempt) (result Result, failure *cause.Error) {
	// Each table commits by itself, so a script with two may be half applied.
	repeatable := !invocation.OwnWait && bytes.Count(invocation.Stdin, []byte("\nCOMMIT")) <= 1
	began := time.Now()
	for range retry.Attempts(ctx) {
		// From 1.8.8, iptables waits for the lock even when it is not told to.
		if !mayWait(ctx) && c.wouldWait() {
			failure = cause.New(cause.LockTimeout, c.name(invocation.Tool)+" met a busy lock")
			break
		}
		latest, outcome := try(ctx, c, invocation)
		if failure != nil && outcome != nil && outcome.Kind == cause.CommandTimeout {
			break // the time went on that fault, and this attempt merely met the end of it
		}
		result, failure = latest, outcome
		if failure == nil {
			return result, nil
		}
		// These faults are likely to pass, and changed nothing.
		isPassing := failure.Kind == cause.LockTimeout || isShortage(failure) && result.Status != killedStatus
		if !isPassing || !repeatable || !mayWait(ctx) {
			break
		}
	}
	failure.Evidence = c.evidence(invocation.Tool, result)
	if c.Mode == Legacy && cause.Is(failure, cause.LockTimeout, cause.CommandTimeout) {
		if lock := InspectLock(c.Namespace); lock.Held {
			return result, cause.New(cause.LockTimeout, fmt.Sprintf("%s was still held by %s after %s",
				lock.Path, lock.Holder, time.Since(began).Round(100*time.Millisecond)))
		}
	}
	return result, failure
}

func (f *Finder) runOnce(ctx context.Context, c *candidate, invocation Invocation) (Result, *cause.Error) {
	lockFor := invocation.Tool == Restore && !c.Version.atLeast(1, 6, 2) && !c.restoreLocks
	release, free := func() {}, true
	if lockFor { // that iptables-restore is too old to take the lock itself
		for range retry.Attempts(ctx) {
			if release, free = tryLock(c.Binary); free || !mayWait(ctx) {
				break
			}
		}
	}
	if !free {
		return Result{}, cause.New(cause.LockTimeout, c.name(Restore)+" met a busy lock")
	}
	waiting := invocation
	if !invocation.OwnWait {
		waiting.Args = append(waitFlags(ctx, c.Binary, invocation.Tool), invocation.Args...)
	}
	began := time.Now()
	result, err := f.exec(ctx, c, waiting)
	release()

	switch {
	case err == nil && result.Status == 0:
		return result, nil
	case err != nil && ctx.Err() != nil:
		return result, c.killed(ctx, invocation.Tool, began)
	case lockFor && strings.Contains(string(result.Stderr), "xtables lock"): // the lock file refused it, and not the kernel
		c.restoreLocks = true
		return f.runOnce(ctx, c, invocation)
	}
	return result, c.diagnose(invocation.Tool, result, err)
}

func (c *candidate) killed(ctx context.Context, tool Tool, began time.Time) *cause.Error {
	failure := cause.New(cause.CommandTimeout,
		fmt.Sprintf("%s was killed when the time was up, after %s", c.name(tool), time.Since(began).Round(time.Millisecond)))
	failure.Err = ctx.Err()
	return failure
}

func withDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, defaultTimeout)
}

func secondsLeft(ctx context.Context) int {
	deadline, _ := ctx.Deadline()
	return max(1, int(math.Ceil(time.Until(deadline).Seconds())))
}

// waitFlags makes the tool wait for the lock, as well as its version can.
func waitFlags(ctx context.Context, b Binary, tool Tool) []string {
	seconds := strconv.Itoa(secondsLeft(ctx))
	switch {
	case b.Mode == NFT || tool == Save || !mayWait(ctx):
		return nil
	case b.Version.atLeast(1, 8, 8):
		return []string{"-w", seconds}
	case b.Version.atLeast(1, 6, 2):
		return []string{"-w", seconds, "-W", "20000"} // it polls, by default once a second
	case tool == Restore:
		return nil
	case b.Version.atLeast(1, 6, 0):
		return []string{"-w", seconds}
	case b.Version.atLeast(1, 4, 20):
		return []string{"-w"}
	}
	return nil
}

func (f *Finder) exec(ctx context.Context, c *candidate, invocation Invocation) (Result, error) {
	command := proc.Command{
		Path: c.Path + string(invocation.Tool), Args: invocation.Args, Stdin: invocation.Stdin,
		Env: proc.ToolEnvironment(c.Namespace != mountns.Here()),
	}
	if invocation.Tool == Plain || invocation.Tool == Restore && os.SameFile(c.file, c.restoreFile) {
		command.File = c.multiCall
	}
	began := time.Now()
	var result proc.Result
	err := c.Namespace.Do(func() (err error) {
		result, err = proc.Run(ctx, command)
		return err
	})
	if f.Trace != nil {
		f.Trace(Traced{c.Namespace, append([]string{command.Path}, command.Args...), result.Status, time.Since(began)})
	}
	return Result(result), err
}
