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
)

// needsIptables reports whether a plugin should get another iptables than the runtime's.
func (m Manager) needsIptables(verb plugin.Verb, call Call) bool {
	switch {
	case call.InPlaceOf == "":
		return true
	case verb == plugin.Del:
		return !chained.WritesNoRules(call.Type, call.Request)
	case verb == plugin.Add,
		verb == plugin.Check && m.records().Get(call.Key) != nil: // an older pod has its rules in the runtime's iptables
		return chained.RunsIptables(call.Type, call.Request) || !chained.Knows(call.Type)
	}
	return false
}

// chooseCommands lets the delegate run the node's iptables directly where it can, since going through
// iptables-shim triples the time of each command.
//
// Where the node's mode has no usable iptables, a plugin whose name the wrapper has keeps the runtime's.
// That may be in the other mode, and is what the plugin used before the install.
func (e *execution) chooseCommands(ctx context.Context) {
	if e.mode = e.Mode; e.mode == "" {
		e.mode = e.node.Mode(ctx).Mode
	}
	for _, family := range xtables.Families() {
		file, err := e.node.Finder.Direct(ctx, e.mode, family)
		if err == nil || e.InPlaceOf == "" || e.Mode != "" {
			e.commands[family] = file
		}
	}
	// Left to choose, bridge and ptp run iptables twice to learn what the node's rules already show.
	leftToChoose := chained.Knows(e.Type) && chained.KeysIn(e.Request) == chained.Keys{IPMasq: true}
	if leftToChoose && e.commands[xtables.IPv4] != "" {
		nat, err := e.node.Iptables(e.mode).Table(ctx, xtables.IPv4, "nat")
		if err != nil {
			return
		}
		if works, _ := nat.HasRules(); works {
			e.set("ipMasqBackend", "iptables")
		}
	}
}

// diagnose looks for the cause of a delegate's failure in an iptables that did not report to the wrapper.
func (e *execution) diagnose(ctx context.Context, failure error) error {
	timedOut := cause.Is(failure, cause.CommandTimeout)
	if lock := xtables.InspectLock(mountns.Here()); timedOut && e.mode == xtables.Legacy && lock.Held {
		return cause.New(cause.LockTimeout, fmt.Sprintf("%s was still held by %s", lock.Path, lock.Holder))
	}
	for _, family := range xtables.Families() {
		file, isLinked := e.commands[family]
		if isLinked && file == "" || !timedOut && !strings.Contains(failure.Error(), family.Command()) {
			continue
		}
		if _, err := e.node.Finder.Find(ctx, e.mode, family); err != nil || timedOut {
			return err
		}
		result, err := e.node.Finder.Run(ctx, e.mode, family, xtables.Invocation{Args: []string{"-S", "OUTPUT"}})
		if IsUnusable(result, err) {
			return err
		}
	}
	return nil
}
