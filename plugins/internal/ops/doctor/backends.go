package doctor

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// BackEnd is where a network's ADD would write.
type BackEnd struct {
	// Network is empty for the default settings, which are checked when no conflist maps ports.
	Network string `json:"network,omitempty"`
	node.Choice

	demand hostport.Engine
}

// checkBackEnd asks the kernel about what an ADD would write, as STATUS does, and
// then about the parts that an ADD would go on without.
func (e *examiner) checkBackEnd(ctx context.Context, n *node.Node, network string, options hostport.Options) {
	choice, err := n.Ready(ctx, options)
	if err != nil {
		choice = node.Choice{Reason: "ADD would fail with " + string(cause.Of(err).Kind)}
		if !e.has(MissingCapability) {
			e.findCause(NoBackEnd, Error, "ADD would fail: ", err)
		}
	} else {
		e.findUnsupported(MissingKernelFeature, Warning, "a UDP client may keep reaching the pod that had the port before: ",
			conntrack.Validate(n.Conn))
	}
	e.BackEnds = append(e.BackEnds, BackEnd{network, choice, options.Engine})
}

// excuseIptables turns the lack of iptables into a warning on a node that has no use for it:
// all ports go to nftables, because the networks say so or because nothing else uses iptables.
func (e *examiner) excuseIptables() {
	if slices.ContainsFunc(e.BackEnds, func(b BackEnd) bool { return b.Store != hostport.Nftables }) {
		return
	}
	demanded := !slices.ContainsFunc(e.BackEnds, func(b BackEnd) bool { return b.demand != hostport.EngineNftables })
	broken := slices.ContainsFunc(e.binaries, func(v xtables.Verdict) bool { return v.Rejection != nil })
	excused := map[Code]bool{
		MissingKernelFeature: demanded || !e.modeHasRules,
		NoUsableIptables:     !e.modeHasRules && (demanded || !broken),
	}
	for i, finding := range e.Findings {
		if excused[finding.Code] {
			e.Findings[i].Severity = Warning
		}
	}
}
