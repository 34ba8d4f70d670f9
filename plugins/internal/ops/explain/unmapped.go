package explain

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// unmapped gives the reasons why no rule or record has a port, the surest first.
func (e *explainer) unmapped(port HostPort) Step {
	if e.inventory.Err != nil {
		return fail("mapping", "the rules cannot be read", verdictf(Unknown, "no mapping of %s was found, but not all rules can be read: %v", port, e.inventory.Err).
			advise("fix that first", "portmap-shim doctor"))
	}
	var reasons []*Verdict
	for _, reason := range []func(HostPort) *Verdict{e.notPassedOn, e.mappedOtherwise, e.hostProcess, e.conflistProblem} {
		if found := reason(port); found != nil {
			reasons = append(reasons, found)
		}
	}
	verdict := verdictf(NoMapping, "no pod on this node has %s", port)
	for _, reason := range reasons {
		verdict.Summary += "; " + reason.Summary
	}
	if len(reasons) > 0 {
		verdict.Remedy = reasons[0].Remedy
		return fail("mapping", "none for "+port.String(), verdict)
	}
	verdict.Summary += ". The runtime sends ports only when it starts a pod, and none for a pod on the host's network; CRI-O sends none at all"
	return fail("mapping", "none for "+port.String(), verdict.advise("see that the pod asks for this hostPort and runs on this node; these ports are mapped", "portmap-shim list"))
}

// notPassedOn looks in the runtime's cache, which has a pod's ports even if no plugin got them.
func (e *explainer) notPassedOn(port HostPort) *Verdict {
	for _, cached := range netconf.ReadCache(e.node.Host) {
		asked := slices.ContainsFunc(cached.Mappings(), func(m hostport.Mapping) bool {
			return m.HostPort == port.Number && m.Protocol == port.Protocol && overlap(m.HostIP, port.Address)
		})
		if !asked || !cached.Runs {
			continue
		}
		owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod}
		if problem, remedy := cached.List.PortMappingsProblem(); problem != "" {
			return verdictf(NoMapping, "%s asked for it, but in network %s %s", owner, cached.Network, problem).advise(remedy + ", and recreate the pod")
		}
		if reason := UnusableResult(cached); reason != "" {
			return verdictf(NoMapping, "%s asked for it, but %s", owner, reason).advise(UnusableResultRemedy)
		}
	}
	return nil
}

// UnusableResultRemedy goes with UnusableResult.
const UnusableResultRemedy = "put the port mapping plugin after one that gives the pod an address in that family, and recreate the pod"

// UnusableResult says why a cached pod's ports lead nowhere, if its result has no address for some of them.
func UnusableResult(cached netconf.CachedAttachment) string {
	targets := cached.Result.Targets(cached.Interface)
	for _, m := range cached.Mappings() {
		switch {
		case len(targets) == 0:
			return "its prevResult has no address on its interface " + cached.Interface
		case !slices.ContainsFunc(targets, func(target netip.Prefix) bool { return m.In(xtables.FamilyOf(target.Addr())) }) && !m.HostIP.IsUnspecified():
			return fmt.Sprintf("its prevResult has no address in the family of hostIP %s", m.HostIP)
		}
	}
	return ""
}

func (e *explainer) mappedOtherwise(port HostPort) *Verdict {
	var near []string
	for _, m := range e.mappings {
		if other, ok := m.narrow(HostPort{Port: hostport.Port{Number: port.Number}}); ok {
			near = append(near, fmt.Sprintf("%s has %s", m.Owner, HostPort{other.HostIP, other.host().Port}))
		} else if m.Protocol == port.Protocol && m.ContainerPort == port.Number {
			near = append(near, fmt.Sprintf("it is the container port of %s, whose host port is %s", m.Owner, m.host()))
		}
	}
	if near == nil {
		return nil
	}
	return verdictf(NoMapping, "%s", inventory.Some(slices.Compact(near))).advise("connect to that, or change the pod's ports and recreate it")
}

func (e *explainer) hostProcess(port HostPort) *Verdict {
	sockets := e.HostSockets(Mapping{Row: inventory.Row{HostIP: port.Address, HostPort: port.Number, Protocol: port.Protocol, Count: 1}})
	if len(sockets) == 0 {
		return nil
	}
	return verdictf(NoMapping, "%s listens on %s on the node itself", Holders(sockets[0])[sockets[0].Inode], sockets[0]).
		advise("if that process should answer, no mapping is needed, and the node's input rules decide; otherwise see that the pod asks for this hostPort")
}

func (e *explainer) conflistProblem(HostPort) *Verdict {
	for _, list := range e.source.Lists {
		if list.Err != nil {
			return verdictf(NoMapping, "the runtime cannot load %s: %v", list.Path, list.Err).advise("correct the file, and recreate the pod")
		}
		if problem, remedy := list.PortMappingsProblem(); problem != "" {
			return verdictf(NoMapping, "in %s, %s", filepath.Base(list.Path), problem).advise(remedy + ", and recreate the pod")
		}
	}
	return nil
}
