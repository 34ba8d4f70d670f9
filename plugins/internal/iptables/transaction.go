package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// commandsPerPiece fit the netlink socket that a user namespace gets.
const commandsPerPiece = 200

// transaction is one run of iptables-restore on one table.
type transaction struct {
	Backend
	script
	family xtables.Family
	table  string
	// from is the chain that holds the jumps to be deleted.
	from string
	// toList are chains whose jumps have matches that only iptables can put into words.
	toList []ownedChain

	conditions    []string
	conditionsKey string
}

// deleteJumps deletes a chain's jumps. It goes by their text, because numbers shift
// under concurrent calls.
func (t *transaction) deleteJumps(owned ownedChain) {
	if slices.ContainsFunc(owned.jumps, func(jump netfilter.Rule) bool { return !isPlain(jump) }) {
		t.toList = append(t.toList, owned)
		return
	}
	for _, jump := range owned.jumps {
		t.rule(jump, nil, "-D", t.from)
	}
}

func (t *transaction) deleteChain(owned ownedChain) {
	t.command("-F", owned.name)
	if !owned.referenced {
		t.command("-X", owned.name)
	}
}

func (t *transaction) String() string {
	text := fmt.Sprintf("# %s\n*%s\n", t.family.Command(), t.table)
	for _, owned := range t.toList {
		text += fmt.Sprintf("# -D %s: the %d jumps to %s, as -S lists them\n", t.from, len(owned.jumps), owned.name)
	}
	return text + string(t.text) + "COMMIT\n"
}

// Commit implements hostport.Transaction.
func (t *transaction) Commit(ctx context.Context) error {
	if t.err != nil {
		return t.err
	}
	commands, err := t.listedDeletions(ctx)
	if err != nil {
		return err
	}
	commands = append(commands, t.text...)
	result, err := t.restore(ctx, commands)
	if errors.Is(err, xtables.ErrTooLarge) {
		// Jumps are deleted first and added last, so no packet meets half a chain.
		for piece := range slices.Chunk(slices.Collect(bytes.Lines(commands)), commandsPerPiece) {
			if result, err = t.restore(ctx, bytes.Join(piece, nil)); err != nil {
				break
			}
		}
	}
	return t.explain(result, err)
}

func (t *transaction) restore(ctx context.Context, commands []byte) (xtables.Result, error) {
	return t.Finder.Run(ctx, t.Mode, t.family, xtables.Invocation{
		Tool: xtables.Restore, Args: []string{"--noflush"},
		Stdin: slices.Concat([]byte("*"+t.table+"\n"), commands, []byte("COMMIT\n")),
	})
}

func (t *transaction) listedDeletions(ctx context.Context) ([]byte, error) {
	if t.toList == nil {
		return nil, nil
	}
	listing, err := t.list(ctx, t.family, t.table, t.from)
	if err != nil {
		return nil, err
	}
	var deletions script
	for _, words := range listing {
		target := words[len(words)-1]
		if words[0] == "-A" && slices.ContainsFunc(t.toList, func(owned ownedChain) bool { return owned.name == target }) {
			words[0] = "-D"
			deletions.command(words...)
		}
	}
	return deletions.text, deletions.err
}

// explain finds the cause that iptables does not name.
func (t *transaction) explain(result xtables.Result, err error) error {
	const badArgument = 2
	if !cause.Is(err, cause.Unknown, cause.KernelUnsupported) {
		return err
	}
	failure := cause.Of(err)
	if lack := t.KernelSupport(t.family); lack != nil {
		return cause.Of(lack).WithEvidence(failure.Evidence)
	}
	if len(t.conditions) > 0 && (failure.Kind == cause.Unknown || result.Status == badArgument) {
		return cause.New(cause.InvalidConfig, fmt.Sprintf("%s %q: iptables refuses the rule", t.conditionsKey, t.conditions)).WithEvidence(failure.Evidence)
	}
	return err
}
