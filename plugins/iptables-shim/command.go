package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Exit statuses of our own. None is 1, which callers read as "no such rule".
const (
	badUsage = 2
	busy     = 4 // as iptables has it
	unusable = 127
)

// becomeCommandIfNamed returns only if the name is none of the six commands that this program stands in for.
func becomeCommandIfNamed(name string, words []string) {
	for _, family := range xtables.Families() {
		for _, tool := range xtables.Tools() {
			if name == family.Command()+string(tool) {
				os.Exit(runCommand(family, tool, words))
			}
		}
	}
}

func runCommand(family xtables.Family, tool xtables.Tool, words []string) int {
	if os.Getenv(proc.NestedVariable) != "" {
		return fail(unusable, cause.New(cause.BinaryMissing, "this is iptables-shim, and no real iptables"))
	}
	settings, bad := delegate.CommandSettings()
	settings, unsafe := config.CheckPaths(settings)
	if err := errors.Join(bad, unsafe); err != nil {
		return fail(badUsage, err)
	}
	args := parseArguments(tool, words)
	stdin, stdout, err := args.open()
	if err != nil {
		fmt.Fprintln(os.Stderr, "iptables-shim:", err)
		return 1 // as iptables-restore does
	}

	n := node.Open(settings, logging.New(os.Stderr)) // it lasts as long as the process
	n.Finder.Cache = state.Open(n.Host, settings.DataDir, state.ReadOnly, n.Log).Scratch()
	n.Finder.PassedOver = nil // stderr is iptables' own
	ctx, cancel := context.WithDeadline(context.Background(), delegate.CommandDeadline(settings))
	defer cancel()
	invocation := xtables.Invocation{Tool: tool, Args: args.rest, Stdin: stdin, OwnWait: args.boundsItsWait}
	result, err := n.Finder.Run(ctx, n.Mode(ctx).Mode, family, invocation)
	_, _ = os.Stderr.Write(result.Stderr) // there is nowhere else to say so
	if _, unwritten := stdout.Write(result.Stdout); unwritten != nil && len(result.Stdout) > 0 {
		return fail(1, unwritten)
	}

	// The status is iptables' own, whenever that got as far as an answer.
	if !delegate.IsUnusable(result, err) {
		return result.Status
	}
	delegate.Report(family, cause.Of(err))
	if cause.Is(err, cause.LockTimeout, cause.CommandTimeout, cause.ResourceExhausted) {
		return fail(busy, err)
	}
	return fail(cmp.Or(result.Status, unusable), err)
}

func fail(status int, err error) int {
	fmt.Fprintln(os.Stderr, "iptables-shim:", delegate.InCommandTerms(logging.Message(err)))
	return status
}

// open reads the script, for any number of tries, and opens the output. Both are
// files of the caller's mount namespace, which iptables may not run in.
func (a arguments) open() (stdin []byte, stdout *os.File, err error) {
	switch {
	case a.output != "":
		stdout, err = os.Create(a.output)
		return nil, stdout, err
	case a.input != "":
		stdin, err = os.ReadFile(a.input)
	case a.readsStdin:
		stdin, err = io.ReadAll(os.Stdin)
	}
	return stdin, os.Stdout, err
}
