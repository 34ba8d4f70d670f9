// Package delegate runs a wrapped plugin with a usable iptables on its PATH, and
// retries its teardowns until they succeed.
package delegate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Call is all that it takes to run a delegate, now or from another process.
type Call struct {
	config.Delegation
	// InPlaceOf is the path at which the wrapper has the delegate's own name, if it has.
	InPlaceOf string `json:"inPlaceOf,omitempty"`
	// Path and Args are CNI_PATH and CNI_ARGS.
	Path string `json:"path"`
	Args string `json:"args,omitempty"`
	// Shim is the file that the delegate's iptables commands lead to.
	Shim string       `json:"shim"`
	Mode xtables.Mode `json:"iptablesMode,omitempty"`
	// Addresses are the pod's, as far as they are known.
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// program returns the delegate's path in the place that this is called in.
func (c Call) program() (string, error) {
	if _, absent := os.Stat(c.InPlaceOf); absent == nil {
		return netconf.Original(c.InPlaceOf)
	}
	path, found := netconf.Find(c.Type, filepath.SplitList(c.Path))
	if !found {
		return "", cause.New(cause.BinaryMissing, fmt.Sprintf("there is no plugin %q in %s", c.Type, c.Path)).
			WithRemedy(`install it, or correct the delegate's "type"`)
	}
	return path, nil
}

// with sets a key of the request.
func (c Call) with(key string, value any) Call {
	if conf, err := libcni.InjectConf(&libcni.PluginConfig{Bytes: c.Request}, map[string]any{key: value}); err == nil {
		c.Request = conf.Bytes
	}
	return c
}

// execution is one run of a delegate.
type execution struct {
	call     Call
	mode     xtables.Mode
	commands commands
	proc.Result
	// iptablesErr is why one of those commands could not be carried out.
	iptablesErr error
}

// run calls the delegate once. Its error is a *types.Error if the delegate printed one.
func (m Manager) run(ctx context.Context, verb plugin.Verb, key state.Key, netns string, call Call) (e *execution, err error) {
	// The commands give up first, so that the delegate gets to do the rest of its work.
	deadline, _ := ctx.Deadline()
	deadline = deadline.Add(-time.Until(deadline) / 5)
	e = &execution{call: call, commands: commands{}}
	if call.InPlaceOf == "" || m.needsIptables(verb, key, call) {
		m.chooseCommands(ctx, e)
	}
	args := invoke.Args{
		Command: string(verb), ContainerID: key.Container, IfName: key.Interface, NetNS: netns, Path: call.Path, PluginArgsStr: call.Args,
	}

	// A replay may run in a container that has no plugins of its own.
	hostRoot := m.Node.Settings.HostRoot
	var notFound error
	for _, place := range slices.Compact([]mountns.Namespace{mountns.Here(), m.Node.Host}) {
		env := append(args.AsEnv(),
			modeVariable+"="+string(e.mode), fmt.Sprint(deadlineVariable, "=", deadline.UnixNano()), hostRootVariable+"="+hostRoot,
		)
		notFound = place.Do(func() error {
			program, notFound := call.program()
			if notFound == nil {
				err = e.exec(ctx, program, env)
			}
			return notFound
		})
		if notFound == nil {
			break
		}
		hostRoot = ""
		for family := range e.commands {
			e.commands[family] = "" // that file was this container's
		}
	}
	_, _ = m.Stderr.Write(e.Stderr) // it is the delegate's log, and may be lost as that would
	if err != nil && e.iptablesErr == nil && e.mode != "" {
		e.iptablesErr = m.diagnose(ctx, e, err)
	}
	return e, cmp.Or(notFound, err)
}

// exec leaves the delegate's result in Stdout, as it was printed. It replaces invoke's own
// Exec, which waits past its deadline for the delegate's children and cannot change their PATH.
func (e *execution) exec(ctx context.Context, program string, env []string) error {
	links, err := makeLinks(e.call, e.commands)
	if err == nil {
		defer links.remove()
		env = append(env, "PATH="+links.dir+":"+strings.Join(proc.Folders(), ":"), reportVariable+"="+links.report.Name())
	} else if e.call.InPlaceOf == "" {
		return err // in its own place, the plugin does as well without them as it did before the install
	}
	e.Result, err = proc.Run(ctx, proc.Command{Path: program, Env: env, Stdin: e.call.Request})
	mayHaveIPv6 := len(e.call.Addresses) == 0 || slices.ContainsFunc(e.call.Addresses, netip.Addr.Is6)
	e.iptablesErr = links.readReport(mayHaveIPv6)

	evidence := cause.Evidence{Path: program, ExitStatus: e.Status, Stderr: string(e.Stderr)}
	var printed types.Error
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return cause.New(cause.CommandTimeout, e.call.Type+" did not finish").WithEvidence(evidence)
	case cause.Is(err, cause.ResourceExhausted):
		return err
	case err != nil:
		return cause.Wrap(cause.BinaryBroken, err)
	case e.Status == 0:
		return nil
	case json.Unmarshal(e.Stdout, &printed) == nil && printed.Msg != "":
		return &printed
	}
	return cause.New(cause.BinaryBroken, e.call.Type+" failed without a CNI error").WithEvidence(evidence)
}
