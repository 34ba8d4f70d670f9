// Package doctor answers "why are host ports failing on this node?". It goes by
// the same facts and the same choice as ADD, and changes nothing.
package doctor

import (
	"cmp"
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/layout"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// Report is all that was seen.
type Report struct {
	xtables.Decision
	Layouts    []layout.Layout `json:"layouts"`
	Candidates []Candidate     `json:"candidates"`
	BackEnds   []BackEnd       `json:"backEnds"`
	// Findings have the errors first.
	Findings []Finding `json:"findings"`
}

// BackEnd is where a network's ADD would write.
type BackEnd struct {
	// Network is empty for the default settings, which are checked when no conflist maps ports.
	Network string `json:"network,omitempty"`
	node.Choice
}

// Count returns the number of findings of a severity.
func (r Report) Count(severity Severity) int {
	return len(slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Severity != severity }))
}

// exam collects the findings.
type exam struct {
	Report
	source *inventory.Source
	node   *node.Node
	// binaries are the IPv4 candidates.
	binaries []xtables.Verdict
}

// Examine looks at the node.
func Examine(ctx context.Context, s *inventory.Source) Report {
	e := &exam{source: s, node: s.Node}
	e.Report = Report{Decision: e.node.Mode(ctx), Layouts: s.Layouts.All, Candidates: []Candidate{}, Findings: []Finding{}}
	e.checkPrivileges()
	e.checkIptables(ctx)
	e.checkConflists(ctx)
	if len(e.BackEnds) == 0 {
		e.checkBackEnd(ctx, e.node, "", hostport.Options{})
	}
	inv := s.Snapshot(ctx)
	e.checkAttachments(inv)
	e.checkForwarding(ctx, inv)
	slices.SortStableFunc(e.Findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return e.Report
}

func (e *exam) find(code Code, severity Severity, evidence, remedy string) {
	if finding := (Finding{code, severity, logging.Clip(evidence), remedy}); !slices.Contains(e.Findings, finding) {
		e.Findings = append(e.Findings, finding)
	}
}

// findCause makes a finding of a failure, which has its own evidence and remedy.
func (e *exam) findCause(code Code, severity Severity, where string, err error) {
	for _, failure := range logging.Causes(err) {
		e.find(code, severity, where+string(failure.Kind)+": "+failure.Detail(), failure.Remedy)
	}
}

func (e *exam) has(code Code) bool {
	return slices.ContainsFunc(e.Findings, func(f Finding) bool { return f.Code == code && f.Severity == Error })
}

func (e *exam) checkBackEnd(ctx context.Context, n *node.Node, network string, options hostport.Options) {
	choice, err := n.Ready(ctx, options)
	if err != nil {
		choice = node.Choice{Reason: "ADD would fail with " + string(cause.Of(err).Kind)}
		if !e.has(MissingCapability) {
			e.findCause(NoBackEnd, Error, "ADD would fail: ", err)
		}
	}
	e.BackEnds = append(e.BackEnds, BackEnd{network, choice})
}
