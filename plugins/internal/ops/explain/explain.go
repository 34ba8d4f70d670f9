// Package explain answers "why is this host port dead?". It follows one port from
// the node's address to the socket in the pod, and the reply back to the client.
//
// Without a trace it blames only what is certain from the node's routes and rules.
// With one, the kernel says where a real connection went.
package explain

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// Query is what to explain.
type Query struct {
	Port HostPort
	// From, if set, is the client.
	From netip.Addr
	// Wait, if set, is how long to wait for a connection to trace.
	Wait time.Duration
	// Waiting is called once the trace is in place.
	Waiting func(HostPort)
}

// Report is the steps that were taken, and the verdict on them.
type Report struct {
	Steps   []Step  `json:"steps"`
	Verdict Verdict `json:"verdict"`
}

// endingIn returns the steps and one more, which is the verdict.
func endingIn(steps []Step, last Step) Report {
	return Report{append(slices.Clip(steps), last), Verdict{last}}
}

type explainer struct {
	*Checker
	Query
	source    *inventory.Source
	inventory *inventory.Inventory
	// paths has one mapping for each address at which the port is mapped.
	paths []*mapping
}

// Explain changes nothing on the node, except that a trace has rules while it waits.
func Explain(ctx context.Context, source *inventory.Source, query Query) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, max(source.Node.Settings.Timeout, time.Minute)+query.Wait)
	defer cancel()
	inv := source.Snapshot(ctx)
	checker, err := NewChecker(ctx, source.Node)
	if err != nil {
		return Report{}, err
	}
	defer checker.Close()
	query.Port.Protocol = cmp.Or(query.Port.Protocol, hostport.TCP)
	e := &explainer{Checker: checker, Query: query, source: source, inventory: inv}

	e.findPaths()
	mayWork := false
	for _, m := range e.paths {
		mayWork = e.follow(m) || mayWork
	}
	switch {
	case e.paths == nil:
		return endingIn(nil, e.unmapped().named("mapping")), nil
	case query.Wait > 0 && mayWork:
		return e.traced()
	}
	return e.untraced(), ctx.Err()
}

// follow reads the way to the pod, and probes it. It returns false if the port is dead for certain.
func (e *explainer) follow(m *mapping) bool {
	m.add("mapping", pass("%s to %s, %s", m.host(), m.target, m.Owner))
	return m.add("rules", e.checkRow(m)) && m.check(e.From) && m.add(probeStep, m.checkProbe(e.From)) && !m.failure().certain
}

// untraced reports on the first path that fails, and has a line for each of the others. Many
// pods serve only IPv4, so IPv6 comes before it only for a fault in the mapping itself.
func (e *explainer) untraced() Report {
	chosen := e.paths[max(0, slices.IndexFunc(e.paths, func(m *mapping) bool {
		code := m.failure().Code
		return code != "" && m.family == e.paths[0].family ||
			code == RulesMissing || code == Shadowed || code == AddressMissing
	}))]
	steps := slices.Clone(chosen.steps)
	for _, m := range e.paths {
		switch failure := m.failure(); {
		case m == chosen:
		case failure.Code != "":
			steps = append(steps, note("%s fails: %s", m.host(), failure.Detail).named("also"))
		default:
			steps = append(steps, pass("%s to %s", m.host(), m.target).named("also"))
		}
	}
	works := chosen.works().
		adding(". It can be reached from this node. Traffic from outside was not observed").
		advise("if clients still fail, " + traceAdvice)
	return Report{steps, Verdict{firstFault(chosen.failure(), works)}}
}

func (m *mapping) works() Step {
	step := suspect(OK, "%s leads to %s in %s", m.host(), m.target, m.Owner)
	if sockets := m.podSockets(); sockets != nil {
		return step.adding(", where %s", whoListens(sockets[0]))
	}
	return step
}
