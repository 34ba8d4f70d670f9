// Package delegate runs a wrapped plugin with a usable iptables on its PATH, and
// sees its teardowns through.
package delegate

import (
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

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/plugin"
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

// outcome is how a run of a delegate went.
type outcome struct {
	stdout []byte
	// failure is the delegate's; a *types.Error if it said so in the proper way.
	failure error
	// unusable is why one of its iptables commands could not be carried out.
	unusable error
}

// run calls the delegate once. Retries happen inside its iptables commands.
func (m Manager) run(ctx context.Context, verb plugin.Verb, key state.Key, netns string, call Call) (o outcome) {
	mode := call.Mode
	if mode == "" {
		mode = m.Node.Mode(ctx).Mode
	}
	// The commands give up first, so that the delegate gets to do the rest of its work.
	deadline, _ := ctx.Deadline()
	deadline = deadline.Add(-time.Until(deadline) / 5)
	env := proc.Override(os.Environ(),
		"CNI_COMMAND="+string(verb), "CNI_CONTAINERID="+key.Container, "CNI_IFNAME="+key.Interface, "CNI_NETNS="+netns,
		"CNI_PATH="+call.Path, "CNI_ARGS="+call.Args,
		modeVariable+"="+string(mode), fmt.Sprint(deadlineVariable, "=", deadline.UnixNano()))

	// A replay may run in a container that has no plugins of its own.
	for _, place := range slices.Compact([]mountns.Namespace{mountns.Here(), m.Node.Host}) {
		hostRoot := m.Node.Settings.HostRoot
		if place != mountns.Here() {
			hostRoot = ""
		}
		found := false
		_ = place.Do(func() error { // a place that cannot be entered has no plugin for us
			program, ok := netconf.Find(call.Type, filepath.SplitList(call.Path))
			if found = ok; found {
				o = m.execute(ctx, program, call, proc.Override(env, hostRootVariable+"="+hostRoot))
			}
			return nil
		})
		if found {
			return o
		}
	}
	missing := cause.New(cause.BinaryMissing, fmt.Sprintf("there is no plugin %q in %s", call.Type, call.Path))
	return outcome{failure: missing.WithRemedy(`install it, or correct the delegate's "type"`)}
}

func (m Manager) execute(ctx context.Context, program string, call Call, env []string) (o outcome) {
	links, err := makeLinks(call)
	defer os.RemoveAll(links)
	if err != nil {
		return outcome{failure: err}
	}
	report := filepath.Join(links, reportName)
	env = proc.Override(env, "PATH="+strings.Join(append([]string{links}, proc.Folders()...), ":"), reportVariable+"="+report)
	result, err := proc.Run(ctx, proc.Command{Path: program, Env: env, Stdin: call.Request})
	_, _ = m.Stderr.Write(result.Stderr) // it is the delegate's log, and may be lost as that would

	o.stdout = result.Stdout
	o.unusable = readReport(report, len(call.Addresses) == 0 || slices.ContainsFunc(call.Addresses, netip.Addr.Is6))
	evidence := cause.Evidence{Path: program, ExitStatus: result.Status, Stderr: string(result.Stderr)}
	var said types.Error
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		o.failure = cause.New(cause.CommandTimeout, call.Type+" did not finish").WithEvidence(evidence)
	case err != nil:
		o.failure = cause.Wrap(cause.BinaryBroken, err)
	case result.Status == 0:
	case json.Unmarshal(result.Stdout, &said) == nil && said.Msg != "":
		o.failure = &said
	default:
		o.failure = cause.New(cause.BinaryBroken, call.Type+" failed without a CNI error").WithEvidence(evidence)
	}
	return o
}
