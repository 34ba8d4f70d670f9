package explain

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// findPaths takes from the inventory who has the port at each address: IPv4 first, and "every address" before single ones.
func (e *explainer) findPaths() {
	port := e.Port
	byAddress := map[netip.Addr]*mapping{}
	for _, row := range e.inventory.Rows() {
		if !port.In(row) || row.Standby {
			continue
		}
		// Only the part of the row that has the port matters.
		row.ContainerPort += port.Number - row.HostPort
		row.HostPort, row.Count = port.Number, 1
		if row.HostIP.IsUnspecified() && port.Address.IsValid() && !port.Address.IsUnspecified() {
			row.HostIP = port.Address
		}
		m := e.mappingOf(row)
		reachable := m.HostIP != netip.IPv6Loopback() && (!e.From.IsValid() || e.From.Is4() == m.HostIP.Is4())
		// Rows for one address come after those for all, and win among equals.
		if reachable && m.urgency() >= byAddress[m.HostIP].urgency() {
			byAddress[m.HostIP] = m
		}
	}
	addresses := slices.SortedFunc(maps.Keys(byAddress), netip.Addr.Compare)
	for _, address := range addresses {
		byAddress[address].taken = addresses
		e.paths = append(e.paths, byAddress[address])
	}
}

// isShadowed is false if the pod in front has only some other address of the node.
func (m *mapping) isShadowed() bool {
	return m.State == inventory.Shadowed && slices.ContainsFunc(m.Shadow.Ahead.DNATRules, func(f hostport.DNATRule) bool {
		return f.Port == m.host().Port && (!f.HostIP.IsValid() || f.HostIP == m.HostIP)
	})
}

// urgency is highest for a running pod that does not get its port, and lowest for a pod that is gone.
func (m *mapping) urgency() int {
	switch {
	case m == nil, m.State == inventory.Dead:
		return 0
	case m.State == inventory.Missing, m.isShadowed() && m.link.Index != 0:
		return 2
	case m.isShadowed():
		return 0
	}
	return 1
}

// checkRow puts the row's state into words.
func (e *explainer) checkRow(m *mapping) Step {
	switch {
	case m.State == inventory.Missing:
		return fail(RulesMissing, "%s wants %s for %s, but %s", m.Owner, m.host(), m.target, m.Reason).
			advise("a firewall reload does this; restore the rules, and run portmap-shim-agent to have that done at once").
			run(repairCommand)
	case m.State == inventory.Dead:
		return whyGone(fail(Unreachable, "%s belongs to %s at %s", m.host(), m.Owner, m.target), m.Of.Decision)
	case m.Rules == nil:
		return fail(Unknown, "%s has a record for %s and no rules, and nothing shows whether it runs: %s",
			m.Owner, m.host(), m.Reason).
			advise("run `portmap-shim doctor`")
	case !m.isShadowed():
		return pass("in %s, with no other pod in front", m.Store)
	}
	front := e.source.OwnerOf(m.Shadow.By.Attachment)
	step := fail(Shadowed, "%s at %s wants %s, but the rules of %s come first", m.Owner, m.target, m.host(), front)
	if !m.Shadow.Certain {
		step = step.adding(", or may: they are in %s, and the kernel does not tell the order of its stores",
			m.Shadow.Ahead.Store)
	}
	return ShadowRemedy(step, m.Row, front)
}

// ShadowRemedy says how to get a row's ports back from the pod in front.
func ShadowRemedy(step Step, row inventory.Row, front inventory.Owner) Step {
	const remove = "if %s is gone, run `" + repairCommand + " --remove %s`"
	switch shadow := row.Shadow; {
	case shadow.By.Liveness.Life == pod.Dead:
		return whyGone(step, shadow.By)
	case shadow.IsWrong():
		return step.advise("the newer pod should have the port; put the rules back in order").run(repairCommand)
	case shadow.By.Liveness.Life == pod.Unknown:
		return step.advise(remove, front, shellWord(front.ShortContainer()))
	case shadow.Of.Liveness.Life == pod.Unknown:
		return step.advise(remove, row.Owner, shellWord(row.ShortContainer()))
	}
	return step.advise("give one of the two pods another host port")
}

// whyGone adds why a dead pod still has the port.
func whyGone(step Step, dead *reconcile.Decision) Step {
	if dead.Pending == nil || dead.Pending.Value.Cause == nil {
		return step.adding("; that pod is gone: %s", dead.Liveness.Reason).
			advise("remove what is left of it; if a new pod should have the port, see why that has not started").
			run(repairCommand)
	}
	failure := dead.Pending.Value.Cause
	return step.adding("; that pod was deleted, and its teardown is %s because of %s: %s",
		inventory.PendingFor(dead.Pending.Value.Since), failure.Kind, failure.Detail()).
		advise("%s; then run `%s`", failure.Remedy, repairCommand)
}
