package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// unmapped gives the reasons why no rule or record has the port, and the remedy of the surest.
func (e *explainer) unmapped() Step {
	if e.inventory.Err != nil {
		return fail(Unknown, "no mapping of %s was found, but not all rules can be read: %v", e.Port, e.inventory.Err).
			advise("fix that first; `portmap-shim doctor` says how")
	}
	step := fail(NoMapping, "no pod on this node has %s", e.Port)
	for _, reason := range []Step{e.notPassedOn(), e.mappedOtherwise(), e.hostProcess(), e.conflistProblem()} {
		if reason.Detail != "" {
			step = step.adding("; %s", reason.Detail)
			step.Advice = cmp.Or(step.Advice, reason.Advice)
		}
	}
	if step.Advice != "" {
		return step
	}
	return step.adding(". The runtime sends ports only when it starts a pod, and none for a pod on the host's network; CRI-O sends none at all").
		advise("see that the pod asks for this hostPort and runs on this node; `portmap-shim list` shows the ports that are mapped")
}

// notPassedOn looks in the runtime's cache, which has a pod's ports even if no plugin got them.
func (e *explainer) notPassedOn() Step {
	for _, cached := range netconf.ReadCache(e.node.Host) {
		asked := slices.ContainsFunc(RowsOf(cached), e.Port.In)
		// containerd caches a pod's ports with the network that it runs for lo, too.
		if !asked || !cached.Runs || cached.Interface == "lo" {
			continue
		}
		if problem, remedy := cached.List.PortMappingsProblem(); problem != "" {
			return note("%s asked for it, but in network %s %s", RowsOf(cached)[0].Owner, cached.Network, problem).
				advise("%s, and recreate the pod", remedy)
		}
		if step := CheckResult(cached); step.Detail != "" {
			return step
		}
	}
	return nothingToSay
}

// RowsOf returns the host ports that a cached pod asked for.
func RowsOf(cached netconf.CachedAttachment) (rows []inventory.Row) {
	owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod, Network: cached.Network}
	for _, m := range cached.Mappings() {
		rows = append(rows,
			inventory.Row{HostIP: m.HostIP, HostPort: m.HostPort, Protocol: m.Protocol, Count: 1, Owner: owner})
	}
	return rows
}

// CheckResult fails if a cached pod's result has no address for some of its ports.
func CheckResult(cached netconf.CachedAttachment) Step {
	targets := cached.Result.Targets(cached.Interface)
	for _, row := range RowsOf(cached) {
		serves := func(target netip.Prefix) bool {
			return !row.HostIP.IsValid() || row.HostIP.IsUnspecified() || row.HostIP.Is4() == target.Addr().Is4()
		}
		if !slices.ContainsFunc(targets, serves) {
			return fail(NoMapping, "%s asked for host port %d on network %s, but its prevResult has no address for it on %s",
				row.Owner, row.HostPort, row.Network, cached.Interface).
				advise("put the port mapping plugin after one that gives the pod an address in that family, and recreate the pod")
		}
	}
	return nothingToSay
}

func (e *explainer) mappedOtherwise() Step {
	var near []string
	port := e.Port.Port
	for _, row := range e.inventory.Rows() {
		if (HostPort{Port: hostport.Port{Number: port.Number}}).In(row) {
			near = append(near, fmt.Sprintf("%s has %s/%s",
				row.Owner, netip.AddrPortFrom(row.HostIP, port.Number), row.Protocol))
		} else if row.Protocol == port.Protocol && row.ContainerPort == port.Number {
			near = append(near, fmt.Sprintf("it is the container port of %s, whose host port is %d",
				row.Owner, row.HostPort))
		}
	}
	return note("%s", inventory.Some(slices.Compact(near))).
		advise("connect to that, or change the pod's ports and recreate it")
}

func (e *explainer) hostProcess() Step {
	sockets := e.listeners(e.Port.Protocol, e.Port.Address, e.Port.Number, 1)
	if sockets == nil {
		return nothingToSay
	}
	return note("%s on the node itself", whoListens(sockets[0])).
		advise("if that process should answer, no mapping is needed, and the node's input rules decide; otherwise see that the pod asks for this hostPort")
}

// conflistProblem spares a network without a port mapping plugin, as long as another has one.
func (e *explainer) conflistProblem() Step {
	anyMapsPorts := slices.ContainsFunc(e.source.Lists, netconf.List.MapsPorts)
	for _, list := range e.source.Lists {
		if list.Err != nil {
			return note("the runtime cannot load %s: %v", list.Path, list.Err).
				advise("correct the file, and recreate the pod")
		}
		if problem, remedy := list.PortMappingsProblem(); problem != "" && (list.MapsPorts() || !anyMapsPorts) {
			return note("in %s, %s", list.Path, problem).advise("%s, and recreate the pod", remedy)
		}
	}
	return nothingToSay
}
