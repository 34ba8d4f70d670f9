// Package delegate runs a wrapped plugin with a usable iptables on its PATH, and
// retries its teardowns until they succeed.
package delegate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Call is all that it takes to run a delegate, now or from another process.
type Call struct {
	config.Delegation
	// Path and Args are CNI_PATH and CNI_ARGS.
	Path string `json:"path"`
	Args string `json:"args,omitempty"`
	// Shim is the file that the delegate's iptables commands lead to.
	Shim string       `json:"shim"`
	Mode xtables.Mode `json:"iptablesMode,omitempty"`
	// Addresses are the pod's, as far as they are known.
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// execution is one run of a delegate. It replaces invoke's own Exec, which waits
// past its deadline for the delegate's children and cannot change their PATH.
type execution struct {
	invoke.DefaultExec
	call Call
	// variables are the settings of the delegate's iptables commands.
	variables []string
	proc.Result
	// iptablesErr is why one of those commands could not be carried out.
	iptablesErr error
}

// run calls the delegate once. Its error is a *types.Error if the delegate printed one.
func (m Manager) run(ctx context.Context, verb plugin.Verb, key state.Key, netns string, call Call) (e *execution, err error) {
	e = &execution{call: call}
	mode := call.Mode
	if mode == "" {
		mode = m.Node.Mode(ctx).Mode
	}
	// The commands give up first, so that the delegate gets to do the rest of its work.
	deadline, _ := ctx.Deadline()
	deadline = deadline.Add(-time.Until(deadline) / 5)
	args := &invoke.Args{Command: string(verb), ContainerID: key.Container, IfName: key.Interface, NetNS: netns, Path: call.Path, PluginArgsStr: call.Args}

	// A replay may run in a container that has no plugins of its own.
	hostRoot := m.Node.Settings.HostRoot
	for _, place := range slices.Compact([]mountns.Namespace{mountns.Here(), m.Node.Host}) {
		e.variables = []string{modeVariable + "=" + string(mode), fmt.Sprint(deadlineVariable, "=", deadline.UnixNano()), hostRootVariable + "=" + hostRoot}
		if place.Do(func() error {
			program, notFound := invoke.FindInPath(call.Type, filepath.SplitList(call.Path))
			if notFound == nil {
				err = invoke.ExecPluginWithoutResult(ctx, program, call.Request, args, e) // a result passes through as it was printed
			}
			return notFound
		}) == nil {
			_, _ = m.Stderr.Write(e.Stderr) // it is the delegate's log, and may be lost as that would
			return e, err
		}
		hostRoot = ""
	}
	return e, cause.New(cause.BinaryMissing, fmt.Sprintf("there is no plugin %q in %s", call.Type, call.Path)).
		WithRemedy(`install it, or correct the delegate's "type"`)
}

// ExecPlugin implements invoke.Exec.
func (e *execution) ExecPlugin(ctx context.Context, program string, request []byte, env []string) ([]byte, error) {
	links, err := makeLinks(e.call)
	if err != nil {
		return nil, err
	}
	defer links.remove()
	env = slices.Concat(env, e.variables, []string{"PATH=" + links.dir + ":" + strings.Join(proc.Folders(), ":"), reportVariable + "=" + links.report.Name()})
	e.Result, err = proc.Run(ctx, proc.Command{Path: program, Env: env, Stdin: request})
	e.iptablesErr = links.readReport(len(e.call.Addresses) == 0 || slices.ContainsFunc(e.call.Addresses, netip.Addr.Is6))

	evidence := cause.Evidence{Path: program, ExitStatus: e.Status, Stderr: string(e.Stderr)}
	var printed types.Error
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return nil, cause.New(cause.CommandTimeout, e.call.Type+" did not finish").WithEvidence(evidence)
	case cause.Is(err, cause.ResourceExhausted):
		return nil, err
	case err != nil:
		return nil, cause.Wrap(cause.BinaryBroken, err)
	case e.Status == 0:
		return e.Stdout, nil
	case json.Unmarshal(e.Stdout, &printed) == nil && printed.Msg != "":
		return nil, &printed
	}
	return nil, cause.New(cause.BinaryBroken, e.call.Type+" failed without a CNI error").WithEvidence(evidence)
}
