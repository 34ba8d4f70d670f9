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

type explainer struct {
	*Checker
	Query
	source    *inventory.Source
	inventory *inventory.Inventory
	mappings  []Mapping
	pods      map[podID]*Pod
}

type podID struct {
	netns   string
	address netip.Addr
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
	ctx, cancel := context.WithTimeout(ctx, max(source.Node.Settings.Timeout, time.Minute)+query.Wait)
	defer cancel()
	checker, err := NewChecker(source.Node)
	if err != nil {
		return Report{}, err
	}
	query.Port.Protocol = cmp.Or(query.Port.Protocol, hostport.TCP)
	e := &explainer{Checker: checker, Query: query, source: source, inventory: source.Snapshot(ctx), pods: map[podID]*Pod{}}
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
func (e *explainer) follow(ctx context.Context, c claim, others []Mapping) []Step {
	m := c[0]
	for _, other := range others {
		m.taken = append(m.taken, other.HostIP)
	}
	steps := []Step{pass("mapping", fmt.Sprintf("%s to %s, %s", m.host(), m.target(), m.Owner))}
	goesOn := func(step Step) bool {
		steps = append(steps, step)
		return !step.certain
	}
	if !goesOn(e.checkRules(c, others)) || !goesOn(e.CheckAddress(m)) || !goesOn(e.CheckRoute(m, e.pod(m))) {
		return steps
	}
	route := len(steps) - 1
	if !goesOn(e.CheckForwarding(m)) {
		return steps
	}
	inside, answered := e.checkInside(ctx, m, e.pod(m))
	if answered && steps[route].Status == Fail {
		steps[route] = pass(steps[route].Name, "to the pod by a way that is unusual, and works")
	}
	return slices.Concat(steps, []Step{e.checkPolicies(ctx, m)}, e.checkClient(m, answered), inside)
}

// checkClient follows the way back. If no client was named, the node's own address stands for one.
func (e *explainer) checkClient(m Mapping, answered bool) (steps []Step) {
	pod := e.pod(m)
	if !pod.Has(m.PodIP) {
		return nil
	}
	client := cmp.Or(e.From, e.probeAddress(m))
	masqueraded := m.masquerades&hostport.FromElsewhere != 0 || client.IsLoopback() || client == m.PodIP && m.masquerades&hostport.FromSubnet != 0
	if !masqueraded {
		step := e.checkWayBack(m, pod, client)
		if answered && !e.From.IsValid() && step.Status == Fail {
			step.Status = Note
		}
		steps = append(steps, step)
	}
	if step, off := e.checkHairpin(m, pod); off {
		if e.From != m.PodIP {
			step.Status = Note
		}
		steps = append(steps, step)
	}
	return steps
}

// untraced reports on the first path that fails, and has a line for each of the others. Many
// pods serve only IPv4, so IPv6 comes before it only for a fault in the mapping itself.
func (e *explainer) untraced(paths []path) Report {
	chosen := max(0, slices.IndexFunc(paths, func(p path) bool {
		step, failed := p.failure()
		return failed && (p.family() == paths[0].family() || slices.Contains([]Code{RulesMissing, Shadowed, AddressMissing}, step.Verdict.Code))
	}))
	p := paths[chosen]
	report := Report{Steps: slices.Clone(p.steps)}
	for _, other := range slices.Delete(slices.Clone(paths), chosen, chosen+1) {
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
	pod, known := e.pods[podID{m.Netns, m.PodIP}]
	if !known {
		if pod = e.OpenPod(m.Netns); pod == nil {
			pod = e.findPod(m.PodIP)
		}
		e.pods[podID{m.Netns, m.PodIP}] = pod
	}
	return pod
}

func (e *explainer) closePods() {
	for _, pod := range e.pods {
		pod.Close()
	}
}
