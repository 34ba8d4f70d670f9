// Package explain answers "why is this host port dead?". It follows one port from
// the node's address to the socket in the pod.
//
// It does not work out what a firewall would do. Without a trace it blames only
// what is certain from the node's settings, and with one the kernel says where a
// real packet went.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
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

type explainer struct {
	*Checker
	Query
	source    *inventory.Source
	inventory *inventory.Inventory
	mappings  []Mapping
	pods      map[netip.Addr]*Pod
}

// path is the way to the pod from one address of the node, or from all of a family.
type path struct {
	Mapping
	steps []Step
}

// failure returns the first failed step, but a certain one before any other.
func (p path) failure() (Step, bool) {
	i := slices.IndexFunc(p.steps, func(s Step) bool { return s.certain })
	if i < 0 {
		i = slices.IndexFunc(p.steps, func(s Step) bool { return s.Status == Fail })
	}
	if i < 0 {
		return Step{}, false
	}
	return p.steps[i], true
}

func (p path) isDead() bool {
	step, _ := p.failure()
	return step.certain
}

// Explain changes nothing on the node, except that a trace has rules while it waits.
func Explain(ctx context.Context, source *inventory.Source, query Query) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, source.Node.Settings.Timeout+query.Wait)
	defer cancel()
	checker, err := NewChecker(source.Node)
	if err != nil {
		return Report{}, err
	}
	query.Port.Protocol = cmp.Or(query.Port.Protocol, hostport.TCP)
	e := &explainer{Checker: checker, Query: query, source: source, inventory: source.Snapshot(ctx), pods: map[netip.Addr]*Pod{}}
	e.mappings = Mappings(e.inventory)
	defer e.closePods()

	paths := e.followAll(ctx)
	switch {
	case len(paths) == 0:
		step := e.unmapped(query.Port)
		return Report{[]Step{step}, *step.Verdict}, nil
	case query.Wait == 0 || !slices.ContainsFunc(paths, func(p path) bool { return !p.isDead() }):
		return e.untraced(paths), ctx.Err()
	}
	return e.traced(ctx, paths)
}

// followAll returns a path for each address at which the port is mapped.
func (e *explainer) followAll(ctx context.Context) (paths []path) {
	var mappings []Mapping
	for _, m := range e.mappings {
		m, ok := m.narrow(e.Port)
		if ok && m.HostIP != netip.IPv6Loopback() && (!e.From.IsValid() || e.From.Is4() == m.PodIP.Is4()) {
			mappings = append(mappings, m)
		}
	}
	for _, c := range claims(mappings) {
		paths = append(paths, path{c[0], e.follow(ctx, c, mappings)})
	}
	return paths
}

// follow stops at a certain failure, since what lies behind it would only fail for that reason.
func (e *explainer) follow(ctx context.Context, c claim, others []Mapping) (steps []Step) {
	m := c[0]
	steps = []Step{pass("mapping", fmt.Sprintf("%s to %s, %s", m.host(), m.target(), m.Owner))}
	for _, check := range []func() []Step{
		func() []Step { return []Step{e.checkRules(c, others)} },
		func() []Step { return []Step{e.CheckAddress(m)} },
		func() []Step { return []Step{e.CheckRoute(m, e.pod(m))} },
		func() []Step { return []Step{e.CheckForwarding(m)} },
		func() []Step { return append([]Step{e.checkPolicies(ctx, m)}, e.checkClient(m)...) },
		func() []Step { return e.checkInside(ctx, m, e.pod(m)) },
	} {
		if steps = append(steps, check()...); steps[len(steps)-1].certain {
			break
		}
	}
	return steps
}

// checkClient follows the way back. If no client was named, the node's own address stands for one.
func (e *explainer) checkClient(m Mapping) (steps []Step) {
	pod := e.pod(m)
	if !pod.Has(m.PodIP) {
		return nil
	}
	client := cmp.Or(e.From, e.probeAddress(m))
	masqueraded := m.masquerades&hostport.FromElsewhere != 0 || client.IsLoopback() || client == m.PodIP && m.masquerades&hostport.FromSubnet != 0
	if !masqueraded {
		steps = append(steps, e.checkWayBack(m, pod, client))
	}
	if step, off := e.checkHairpin(m, pod); off {
		if e.From != m.PodIP {
			step.Status = Note
		}
		steps = append(steps, step)
	}
	return steps
}

// untraced reports on the first path, and has a line for each of the others.
func (e *explainer) untraced(paths []path) Report {
	p := paths[0]
	report := Report{Steps: p.steps}
	for _, other := range paths[1:] {
		if step, failed := other.failure(); failed {
			report.Steps = append(report.Steps, note("also", fmt.Sprintf("%s fails: %s", other.host(), step.Detail)))
		} else {
			report.Steps = append(report.Steps, pass("also", fmt.Sprintf("%s to %s", other.host(), other.target())))
		}
	}
	if step, failed := p.failure(); failed {
		report.Verdict = *step.Verdict
		return report
	}
	report.Verdict = *e.works(p.Mapping, "It can be reached from this node. Traffic from outside was not observed").
		advise("if clients still fail, "+traceAdvice, p.traceCommand())
	return report
}

func (e *explainer) works(m Mapping, proof string) *Verdict {
	listener := ""
	if pod := e.pod(m); pod != nil {
		if socket, found, _ := pod.listener(m); found {
			listener = ", where a socket listens on " + socket.String()
			if process, seen := Holders(socket)[socket.Inode]; seen {
				listener = fmt.Sprintf(", where %s listens on %s", process, socket)
			}
		}
	}
	return verdictf(OK, "%s leads to %s in %s%s. %s", m.host(), m.target(), m.Owner, listener, proof)
}

func (e *explainer) pod(m Mapping) *Pod {
	pod, known := e.pods[m.PodIP]
	if !known {
		if pod = e.OpenPod(m.Netns); pod == nil {
			pod = e.findPod(m.PodIP)
		}
		e.pods[m.PodIP] = pod
	}
	return pod
}

func (e *explainer) closePods() {
	for _, pod := range e.pods {
		pod.Close()
	}
}
