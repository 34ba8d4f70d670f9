package hostport

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Check compares the kernel's rules with the wanted ones, in whichever store
// they are. It accepts stock's.
func (m *Manager) Check(ctx context.Context, a Attachment) error {
	if len(a.Mappings) == 0 {
		return nil
	}
	for _, plan := range a.Plans() {
		found, fault, err := m.faultIn(ctx, plan)
		if found != nil && !found.IsStock() && err == nil {
			fault, err = m.faultSinceAdd(ctx, plan, found.Store)
		}
		if err != nil {
			return err
		}
		if fault != "" {
			return cause.New(cause.StaleState, fmt.Sprintf("the %s rules of container %s on network %s are not as wanted: %s",
				plan.Family, a.ID.Container, a.ID.Network, fault)).WithRemedy("run `portmap-shim repair`, or restart the pod")
		}
	}
	return nil
}

// faultSinceAdd finds what takes the record to see: the kernel has conditions
// only as compiled, and cannot tell a lost guard from one that it never allowed.
func (m *Manager) faultSinceAdd(ctx context.Context, plan Plan, store Store) (string, error) {
	record := m.record(plan.ID)
	if record == nil || record.Outcome != Added || record.Store != store {
		return "", nil
	}
	written, key := Plan{Attachment: record.Request, Family: plan.Family}.Conditions()
	if wanted, _ := plan.Conditions(); !slices.Equal(written, wanted) {
		return fmt.Sprintf("they were written with %s %q", key, written), nil
	}
	return m.guardFault(ctx, record, plan)
}

// faultIn returns the entry that carries the plan out, in whichever store, or else the fault.
func (m *Manager) faultIn(ctx context.Context, plan Plan) (found *Entry, fault string, err error) {
	if len(plan.Forwards) == 0 {
		return nil, "", nil
	}
	fault = "there are none"
	for _, backend := range m.Backends {
		rules, readErr := backend.Read(ctx, plan.Family, Query{ID: plan.ID})
		if readErr != nil {
			err = readErr
			continue
		}
		own, _ := split(rules.Entries(), plan.Attachment)
		if len(own) == 0 {
			continue
		}
		if fault = difference(plan, own); fault == "" {
			if fault, readErr = sharedFault(rules, plan); fault == "" {
				return &own[0], "", readErr
			}
		}
		fault += " in " + string(backend.Store())
	}
	return nil, fault, err
}

// difference says how the entries fall short of the plan, if they do.
func difference(plan Plan, own []Entry) string {
	want, have := indexOf(plan.Forwards), indexOf(forwardsOf(own))
	for _, f := range plan.Forwards {
		wanted, _ := want.match(f.Port, f.HostIP)
		found, ok := have.match(f.Port, f.HostIP)
		// Stock does not put a mapping for one address ahead of one for all.
		if i := slices.IndexFunc(have[f.Port], func(h Forward) bool { return h.HostIP == f.HostIP }); i >= 0 && own[0].IsStock() {
			found = have[f.Port][i]
		}
		switch {
		case !ok:
			return fmt.Sprintf("%s is missing", f)
		case found.Target != wanted.Target:
			return fmt.Sprintf("%s goes to %s and not to %s", f, found.Target, wanted.Target)
		case found.HostIP != wanted.HostIP:
			return fmt.Sprintf("%s is open on every address", f)
		case wanted.Masquerades&^found.Masquerades != 0:
			return fmt.Sprintf("%s is not masqueraded", f)
		}
	}
	for _, f := range forwardsOf(own) {
		if want[f.Port] == nil {
			return fmt.Sprintf("%s is not in the request", f)
		}
	}
	// Conditions can be any match, so only their presence is compared. Stock keeps
	// its nftables ones in shared chains, and a match on a /0 leaves no trace.
	conditions, key := plan.Conditions()
	traceless := own[0].Store == Nftables && own[0].IsStock() ||
		slices.ContainsFunc(conditions, func(word string) bool { return strings.HasSuffix(word, "/0") })
	if len(conditions) > 0 && !own[0].Conditional && !traceless {
		return key + " is not applied"
	}
	return ""
}

func sharedFault(rules Ruleset, plan Plan) (string, error) {
	lacks, err := rules.MissingShared(plan)
	if len(lacks) == 0 {
		return "", err
	}
	return "no " + strings.Join(lacks, ", no "), nil
}
