package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Check succeeds if the kernel has the request's rules, in whichever store, and nothing takes their traffic. It accepts stock's.
func (r *Reconciler) Check(ctx context.Context, a hostport.Attachment) error {
	if len(a.DNATRules()) == 0 {
		return nil
	}
	record := state.Record{Request: a, Joined: pod.Uptime(), Outcome: state.Added}
	saved := r.State.Records().Get(a.ID)
	if saved != nil && saved.Err == nil {
		record.Joined, record.Age, record.Netns = saved.Value.Joined, saved.Value.Age, saved.Value.Netns
	}
	// With every attachment spared, the plan moves nothing and judges the rules where they are.
	spareAll := func(*Attachment) bool { return true }
	plan := Decide(r.Observe(ctx, Scope{IDs: []hostport.ID{a.ID}}, Intent{Own: a.ID, Record: &record, Spare: spareAll}))
	own := plan.Of(a.ID)
	fault, remedy := cmp.Or(own.Fault, own.changedConditions(saved)), "run `portmap-shim repair`, or restart the pod"
	for _, s := range plan.Shadows() {
		if fault == "" && s.Of == own && s.Certain && (!s.IsStandby() || s.By.Fate == Remove) {
			fault = fmt.Sprintf("the rules of %s take the traffic to %s", s.Ahead.Owner, hostport.Brief(s.DNATRules))
			if !s.IsWrong() {
				remedy = "give one of the two pods another host port; `portmap-shim doctor` says if the other may be gone"
			}
		}
	}
	if fault == "" {
		return r.serveLocalhost(loopback.Observe(plan.LocalhostLinks()))
	}
	return cmp.Or(plan.Err(), error(cause.New(cause.StaleState, fmt.Sprintf("container %s on network %s: %s", a.ID.Container, a.ID.Network, fault)).
		WithRemedy(remedy)))
}

// changedConditions goes by the saved record, since the kernel has conditions only in compiled form.
func (d *Decision) changedConditions(saved *recordFile) (fault string) {
	if saved == nil || saved.Value.Outcome != state.Added || slices.ContainsFunc(d.Installed, Installed.IsStock) {
		return ""
	}
	for _, desired := range d.Desired {
		written, key := hostport.DesiredRules{Attachment: saved.Value.Request, Family: desired.Family}.Conditions()
		if wanted, _ := desired.Conditions(); !slices.Equal(written, wanted) {
			return fmt.Sprintf("its %s rules were written with %s %q", desired.Family, key, written)
		}
	}
	return ""
}
