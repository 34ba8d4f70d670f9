package nftables

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// longestArgument is well under the kernel's limit for one.
const longestArgument = 64 << 10

// Program is the nft program, in the host's mount namespace or else in this one.
type Program struct{ Host mountns.Namespace }

// Works returns an error if no nft can be run.
func (p Program) Works(ctx context.Context) error {
	_, err := p.Output(ctx, "--version")
	return err
}

// Output runs nft and returns what it printed. It passes over any that cannot start.
func (p Program) Output(ctx context.Context, args ...string) ([]byte, error) {
	failure := cause.New(cause.BinaryMissing,
		"conditions in nftables syntax need the nft program, and there is none in "+strings.Join(proc.Folders(), ":"))
	for _, namespace := range slices.Compact([]mountns.Namespace{p.Host, mountns.Here()}) {
		environment := proc.ToolEnvironment(namespace != mountns.Here())
		for _, folder := range proc.Folders() {
			command := proc.Command{Path: filepath.Join(folder, "nft"), Args: args, Env: environment}
			var result proc.Result
			err := namespace.Do(func() (err error) {
				if _, err = os.Stat(command.Path); err != nil {
					return fs.ErrNotExist
				}
				result, err = proc.Run(ctx, command)
				return err
			})
			evidence := cause.Evidence{
				Path: command.Path, Namespace: namespace.String(), ExitStatus: result.Status, Stderr: string(result.Stderr),
			}
			switch {
			case err == fs.ErrNotExist: //nolint:errorlint // a wrapped one is a missing interpreter
			case errors.Is(err, context.DeadlineExceeded):
				return nil, cause.New(cause.CommandTimeout, "nft did not finish").WithEvidence(evidence)
			case errors.Is(err, unix.E2BIG):
				return nil, cause.New(cause.InvalidConfig,
					"portMappings: there are too many for one run of nft, which conditions in its syntax need").
					WithRemedy("map fewer ports, or use a network without conditions")
			case cause.Is(err, cause.ResourceExhausted):
				return nil, err
			case err != nil:
				failure = cause.Wrap(cause.BinaryBroken, err).WithEvidence(evidence)
			case result.Status >= 126:
				failure = cause.New(cause.BinaryBroken, "nft cannot run").WithEvidence(evidence)
			case result.Status != 0:
				return nil, cause.New(cause.Unknown, "nft failed").WithEvidence(evidence)
			default:
				return result.Stdout, nil
			}
		}
	}
	return nil, failure
}

// textTransaction is a transaction with conditions, which only nft can compile.
type textTransaction struct {
	*Transaction
	program    Program
	conditions []string
	key        string
}

// Commit gives the script as arguments, which nft joins with spaces. Its "-f -"
// opens /dev/stdin, and under a hostRoot that is not ours.
func (t textTransaction) Commit(ctx context.Context) error {
	if t.hasHandles {
		if _, err := t.table.CheckHandles(); err != nil {
			return err
		}
	}
	var args []string
	script := t.String()
	for len(script) > longestArgument {
		cut := max(strings.LastIndex(script[:longestArgument], ", "), strings.LastIndex(script[:longestArgument], " rule "))
		cut += strings.IndexByte(script[cut:], ' ')
		args, script = append(args, script[:cut]), script[cut+1:]
	}
	_, err := t.program.Output(ctx, append(args, script)...)
	if cause.Is(err, cause.Unknown) {
		evidence := cause.Of(err).Evidence
		evidence.Stderr, _, _ = strings.Cut(evidence.Stderr, "\n") // the rest repeats the script
		if strings.Contains(evidence.Stderr, "Message too long") {
			return cause.New(cause.PermissionDenied, "nft could not send the change").
				WithEvidence(evidence).WithRemedy(tooLargeRemedy)
		}
		if missing := t.missingModule(); missing != nil {
			return missing
		}
		if changed := t.table.ChangedSincePin(); changed != nil && strings.Contains(evidence.Stderr, "File exists") {
			return changed
		}
		return cause.New(cause.InvalidConfig, fmt.Sprintf("%s %q: nft refuses the rule", t.key, t.conditions)).
			WithEvidence(evidence)
	}
	return err
}
