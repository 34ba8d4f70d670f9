// Package doctor answers "why are host ports failing on this node?". It goes by
// the same facts and the same choice as ADD, and changes nothing.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Report is all that was seen.
type Report struct {
	xtables.Decision
	Layouts    []layout.Layout `json:"layouts"`
	Candidates []Candidate     `json:"candidates"`
	BackEnds   []BackEnd       `json:"backEnds"`
	// Findings have the errors first.
	Findings []Finding `json:"findings"`
	// Release is this program's, and Mappings counts the ports of Rows.
	Release  string          `json:"release"`
	Mappings int             `json:"mappings"`
	Rows     []inventory.Row `json:"-"`
}

// Count returns the number of findings of a severity.
func (r Report) Count(severity Severity) int {
	return len(slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Severity != severity }))
}

// examiner collects the findings.
type examiner struct {
	Report
	*inventory.Source
	// binaries are the IPv4 candidates.
	binaries []xtables.Verdict
	// modeHasRules is true if anything has written iptables rules in the node's mode.
	modeHasRules bool
	// found has the index of each finding, by its code, severity and evidence.
	found map[string]int
}

// Examine looks at the node, for no longer than its settings allow.
func Examine(ctx context.Context, options inventory.Options) Report {
	s := inventory.Open(options, state.ReadOnly, logging.New(io.Discard))
	defer s.Close()
	ctx, cancel := context.WithTimeout(ctx, s.Node.Settings.Timeout)
	defer cancel()
	e := &examiner{Source: s, found: map[string]int{}}
	e.Report = Report{Decision: e.Node.Mode(ctx), Layouts: s.Layouts.All, Candidates: []Candidate{}, Findings: []Finding{}}
	e.modeHasRules, _ = xtables.HasRules(ctx, e.Mode) // what cannot be read has its own finding
	e.checkPrivileges()
	e.checkIptables(ctx)
	e.checkConflists(ctx)
	if len(e.BackEnds) == 0 {
		e.checkBackEnd(ctx, e.Node, "", hostport.Options{})
	}
	e.excuseIptables()
	inv := s.Snapshot(ctx)
	e.Release, e.Rows = plugin.CurrentRelease().Version, inv.Rows()
	for _, row := range e.Rows {
		e.Mappings += row.Count
	}
	e.checkProtected(inv)
	e.checkAttachments(inv)
	e.checkChained(ctx, inv)
	e.checkPorts(ctx)
	e.checkLoopback(inv.Plan.LocalhostLinks())
	slices.SortStableFunc(e.Findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return e.Report
}

// find adds a finding. One that is made again gains the ports.
func (e *examiner) find(code Code, severity Severity, evidence, remedy string, ports ...inventory.Row) {
	key := fmt.Sprint(code, severity, evidence)
	i, known := e.found[key]
	if !known {
		i = len(e.Findings)
		e.found[key] = i
		e.Findings = append(e.Findings, Finding{code, severity, logging.Clip(evidence), remedy, nil})
	}
	e.Findings[i].Ports = append(e.Findings[i].Ports, ports...)
}

// findCause makes a finding of a failure, which has its own evidence and remedy. It makes none of nil.
func (e *examiner) findCause(code Code, severity Severity, where string, err error) {
	for _, failure := range logging.Causes(err) {
		e.find(code, severity, where+string(failure.Kind)+": "+failure.Detail(), failure.Remedy)
	}
}

// findUnsupported is findCause for a feature that the kernel lacks. Other failures have findings of their own.
func (e *examiner) findUnsupported(code Code, severity Severity, where string, err error) {
	if cause.Is(err, cause.KernelUnsupported) {
		e.findCause(code, severity, where, err)
	}
}

func (e *examiner) has(code Code) bool {
	return slices.ContainsFunc(e.Findings, func(f Finding) bool { return f.Code == code && f.Severity == Error })
}
