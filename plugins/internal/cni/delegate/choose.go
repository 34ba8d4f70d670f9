package delegate

import (
	"context"
	"fmt"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// needsIptables reports whether a plugin whose name the wrapper has should get another iptables than the runtime's.
func (m Manager) needsIptables(verb plugin.Verb, key state.Key, call Call) bool {
	runsIptables := chained.RunsIptables(call.Type, call.Request) || !chained.Knows(call.Type)
	switch verb {
	case plugin.Add:
		return runsIptables
	case plugin.Check: // a pod from before the install has its rules in the runtime's iptables
		return runsIptables && m.records().Get(key) != nil
	default:
		return verb == plugin.Del && !chained.WritesNoRules(call.Type, call.Request)
	}
}

// chooseCommands lets the delegate run the node's iptables directly where it can, since going through
// iptables-shim triples the time of each command.
//
// Where the node's mode has no usable iptables, a plugin whose name the wrapper has keeps the runtime's.
// That may be in the other mode, and is what the plugin used before the install.
func (m Manager) chooseCommands(ctx context.Context, e *execution) {
	if e.mode = e.call.Mode; e.mode == "" {
		e.mode = m.Node.Mode(ctx).Mode
	}
	for _, family := range xtables.Families() {
		file, err := m.Node.Finder.Direct(ctx, e.mode, family)
		if err == nil || e.call.InPlaceOf == "" || e.call.Mode != "" {
			e.commands[family] = file
		}
	}
	// Left to choose, bridge and ptp run iptables twice to learn what the node's rules already show.
	if e.commands[xtables.IPv4] != "" && chained.ChoosesMasqueradeBackend(e.call.Type, e.call.Request) {
		if works, _ := xtables.HasRules(ctx, e.mode); works {
			e.call = e.call.with("ipMasqBackend", "iptables")
		}
	}
}

// diagnose looks for the cause of a delegate's failure in an iptables that did not report to the wrapper.
func (m Manager) diagnose(ctx context.Context, e *execution, failure error) error {
	timedOut := cause.Is(failure, cause.CommandTimeout)
	if lock := xtables.InspectLock(mountns.Here()); timedOut && e.mode == xtables.Legacy && lock.Held {
		return cause.New(cause.LockTimeout, fmt.Sprintf("%s was still held by %s", lock.Path, lock.Holder))
	}
	for _, family := range xtables.Families() {
		file, isLinked := e.commands[family]
		if isLinked && file == "" || !timedOut && !strings.Contains(failure.Error(), family.Command()) {
			continue
		}
		if _, err := m.Node.Finder.Find(ctx, e.mode, family); err != nil || timedOut {
			return err
		}
		result, err := m.Node.Finder.Run(ctx, e.mode, family, xtables.Invocation{Args: []string{"-S", "OUTPUT"}})
		if IsUnusable(result, err) {
			return err
		}
	}
	return nil
}
