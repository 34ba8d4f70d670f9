package iptables

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// commandsPerPiece fit the netlink socket that a user namespace gets.
const commandsPerPiece = 200

// transaction is one run of iptables-restore on one table.
type transaction struct {
	Backend
	script
	family xtables.Family
	table  string
	// old are chains to remove before the script runs, with their jumps in the chain from.
	old  []ownedChain
	from string

	// The rest is what the new rules use, for the error if they are refused.
	snat          bool
	conditions    []string
	conditionsKey string
}

func (t *transaction) String() string {
	text := fmt.Sprintf("# %s\n*%s\n", t.family.Command(), t.table)
	removal, conditional := t.removeByText()
	for _, owned := range conditional {
		text += fmt.Sprintf("# -D %s: the %d jumps to %s, as -S lists them\n", t.from, len(owned.jumps), owned.name)
	}
	return text + string(removal.text) + string(t.text) + "COMMIT\n"
}

// Commit implements hostport.Transaction.
func (t *transaction) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	rest, conditional := t.removeByText()
	removal, err := t.listedDeletions(ctx, conditional)
	if err != nil {
		return err
	}
	var result xtables.Result
	if err = cmp.Or(removal.err, rest.err); err == nil {
		result, err = t.run(ctx, slices.Concat(removal.text, rest.text, t.text))
	}
	if conditional != nil && cause.Is(err, cause.Unknown, cause.InvalidConfig) {
		result, err = t.commitByNumber(ctx, result, err)
	}
	return t.explain(ctx, result, err)
}

func (t *transaction) run(ctx context.Context, commands []byte) (xtables.Result, error) {
	result, err := t.restore(ctx, commands)
	if errors.Is(err, xtables.ErrTooLarge) {
		// Jumps are deleted first and added last, so no packet meets half a chain.
		for piece := range slices.Chunk(slices.Collect(bytes.Lines(commands)), commandsPerPiece) {
			if result, err = t.restore(ctx, bytes.Join(piece, nil)); err != nil {
				break
			}
		}
	}
	return result, err
}

func (t *transaction) restore(ctx context.Context, commands []byte) (xtables.Result, error) {
	return t.Finder.Run(ctx, t.Mode, t.family, xtables.Invocation{
		Tool: xtables.Restore, Args: []string{"--noflush"},
		Stdin: slices.Concat([]byte("*"+t.table+"\n"), commands, []byte("COMMIT\n")),
	})
}

// explain finds the cause that iptables does not name. It takes a module that
// may not be loaded for a lack of permission.
func (t *transaction) explain(ctx context.Context, result xtables.Result, err error) error {
	const badArgument = 2
	if !cause.Is(err, cause.Unknown, cause.KernelUnsupported, cause.PermissionDenied) {
		return err
	}
	failure := cause.Of(err)
	var missing error
	if t.text != nil {
		missing = t.Validate(ctx, t.family, hostport.Options{SNAT: t.snat})
	}
	if cause.Is(missing, cause.KernelUnsupported) {
		return cause.Of(missing).WithEvidence(failure.Evidence)
	}
	refusesArgument := failure.Kind == cause.Unknown || failure.Kind == cause.KernelUnsupported && result.Status == badArgument
	if len(t.conditions) > 0 && refusesArgument {
		problem := fmt.Sprintf("%s %q: iptables refuses the rule", t.conditionsKey, t.conditions)
		return cause.New(cause.InvalidConfig, problem).WithEvidence(failure.Evidence)
	}
	return err
}
