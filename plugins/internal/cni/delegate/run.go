// Package delegate runs a wrapped plugin with a usable iptables on its PATH, and
// retries its teardowns until they succeed.
package delegate

import (
	"cmp"
	"context"
	"debug/buildinfo"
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
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Call is all that it takes to run a delegate, now or from another process.
type Call struct {
	config.Delegation
	// A replay takes Key from its file, and has no Netns: that path may be another pod's by then.
	Key   state.Key `json:"-"`
	Netns string    `json:"-"`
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
func (c *Call) program() (string, error) {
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

// isReference reports whether the delegate was built from containernetworking/plugins.
func (c *Call) isReference() bool {
	program, _ := c.program() // one that is not found is not
	info, err := buildinfo.ReadFile(program)
	return err == nil && info.Main.Path == "github.com/containernetworking/plugins"
}

// set changes a key of the request.
func (c *Call) set(key string, value any) {
	if conf, err := libcni.InjectConf(&libcni.PluginConfig{Bytes: c.Request}, map[string]any{key: value}); err == nil {
		c.Request = conf.Bytes
	}
}

// execution is one run of a delegate.
type execution struct {
	Call
	node     *node.Node
	mode     xtables.Mode
	commands commands
	output   proc.Result
	// iptablesErr is why one of those commands could not be carried out.
	iptablesErr error
}

// run calls the delegate once. Its error is a *types.Error if the delegate printed one.
func (m Manager) run(ctx context.Context, verb plugin.Verb, call Call) (e *execution, err error) {
	// The commands give up first, so that the delegate gets to do the rest of its work.
	deadline, _ := ctx.Deadline()
	deadline = deadline.Add(-time.Until(deadline) / 5)
	e = &execution{Call: call, node: m.Node, commands: commands{}}
	if m.needsIptables(verb, call) {
		e.chooseCommands(ctx)
	}
	args := invoke.Args{
		Command: string(verb), ContainerID: call.Key.Container, IfName: call.Key.Interface,
		NetNS: call.Netns, Path: call.Path, PluginArgsStr: call.Args,
	}

	// A replay may run in a container that has no plugins of its own.
	hostRoot := m.Node.Settings.HostRoot
	var notFound error
	for _, place := range slices.Compact([]mountns.Namespace{mountns.Here(), m.Node.Host}) {
		env := append(args.AsEnv(),
			modeVariable+"="+string(e.mode),
			hostRootVariable+"="+hostRoot,
			fmt.Sprint(deadlineVariable, "=", deadline.UnixNano()),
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
	_, _ = m.Stderr.Write(e.output.Stderr) // it is the delegate's log, and may be lost as that would
	if err != nil && e.iptablesErr == nil && e.mode != "" {
		e.iptablesErr = e.diagnose(ctx, err)
	}
	return e, cmp.Or(notFound, err)
}

// exec leaves the delegate's result in output, as it was printed. It replaces invoke's own
// Exec, which waits past its deadline for the delegate's children and cannot change their PATH.
func (e *execution) exec(ctx context.Context, program string, env []string) error {
	links, err := e.makeLinks()
	if err == nil {
		defer links.remove()
		env = append(env, "PATH="+links.dir+":"+strings.Join(proc.Folders(), ":"), reportVariable+"="+links.report.Name())
	} else if e.InPlaceOf == "" {
		return err // in its own place, the plugin does as well without them as it did before the install
	}
	e.output, err = proc.Run(ctx, proc.Command{Path: program, Env: env, Stdin: e.Request})
	mayHaveIPv6 := len(e.Addresses) == 0 || slices.ContainsFunc(e.Addresses, netip.Addr.Is6)
	e.iptablesErr = links.readReport(mayHaveIPv6)

	evidence := cause.Evidence{Path: program, ExitStatus: e.output.Status, Stderr: string(e.output.Stderr)}
	var printed types.Error
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return cause.New(cause.CommandTimeout, e.Type+" did not finish").WithEvidence(evidence)
	case cause.Is(err, cause.ResourceExhausted):
		return err
	case err != nil:
		return cause.Wrap(cause.BinaryBroken, err)
	case e.output.Status == 0:
		return nil
	case json.Unmarshal(e.output.Stdout, &printed) == nil && printed.Msg != "":
		return &printed
	}
	return cause.New(cause.BinaryBroken, e.Type+" failed without a CNI error").WithEvidence(evidence)
}
