package hostport

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Check compares the kernel's rules with the wanted ones, in whichever store
// they are. It accepts stock's.
func (m *Manager) Check(ctx context.Context, a Attachment) error {
	for _, plan := range a.Plans() {
		found, fault, err := m.findRules(ctx, plan)
		if found != nil && !found.IsStock() && err == nil {
			fault = m.compareWithRecord(plan, found.Store)
		}
		if err != nil {
			return err
		}
		if fault != "" {
			return cause.New(cause.StaleState, fmt.Sprintf("the %s rules of container %s on network %s %s", plan.Family, a.ID.Container, a.ID.Network, fault)).
				WithRemedy("run `portmap-shim repair`, or restart the pod")
		}
	}
	// Pods outlive an upgrade, and an earlier release made no policies. That is no fault of the pod's.
	return m.ServeOnLocalhost(LocalhostLinks(a.Plans()))
}

// findRules returns the entry that carries the plan out, in whichever store, or else the fault.
func (m *Manager) findRules(ctx context.Context, plan Plan) (found *Entry, fault string, err error) {
	if fault, _ = plan.Fault(nil, nil); fault == "" {
		return nil, "", nil
	}
	for _, backend := range m.Backends {
		rules, readErr := backend.Read(ctx, plan.Family, Query{ID: plan.ID})
		if readErr != nil {
			err = readErr
		} else if own, _ := split(rules.Entries(), plan.owns); own != nil {
			if fault, readErr = plan.Fault(rules, own); fault == "" {
				return &own[0], "", readErr
			}
		}
	}
	return nil, fault, err
}

// compareWithRecord finds what the kernel alone cannot show: it has conditions only in compiled form.
func (m *Manager) compareWithRecord(plan Plan, store Store) (fault string) {
	record := m.record(plan.ID)
	if record == nil || record.Outcome != Added || record.Store != store {
		return ""
	}
	written, key := Plan{Attachment: record.Request, Family: plan.Family}.Conditions()
	if wanted, _ := plan.Conditions(); !slices.Equal(written, wanted) {
		return fmt.Sprintf("were written with %s %q", key, written)
	}
	return ""
}

// Fault says how the attachment's own entries in a ruleset fall short of the plan.
// It ends a sentence that starts "its rules", and is empty if they carry the plan out.
func (p Plan) Fault(rules Ruleset, own []Entry) (string, error) {
	switch {
	case len(p.Forwards) == 0:
		return "", nil
	case len(own) == 0:
		return "are missing", nil
	}
	if wrong := difference(p, own); wrong != "" {
		return fmt.Sprintf("are wrong in %s: %s", own[0].Store, wrong), nil
	}
	missing, err := rules.MissingShared(p)
	if len(missing) == 0 {
		return "", err
	}
	return fmt.Sprintf("get no traffic, because %s has no %s", own[0].Store, strings.Join(missing, ", no ")), nil
}

// errNotInKernel is in the error of a commit that reported success and did not take effect.
var errNotInKernel = errors.New("the change was accepted")

// verify is Fault for rules that were just written. Conditions need not leave a trace.
func (p Plan) verify(backend Backend, rules Ruleset, own []Entry) error {
	p.Options.ConditionsV4, p.Options.ConditionsV6 = nil, nil
	fault, err := p.Fault(rules, own)
	if fault == "" {
		return err
	}
	return notApplied(backend, fmt.Sprintf("the %s rules of container %s %s", p.Family, p.ID.Container, fault))
}

func notApplied(backend Backend, evidence string) error {
	err := fmt.Errorf("%w by %s, but %s", errNotInKernel, backend.Store(), evidence)
	if backend.Store() == Nftables {
		return cause.Wrap(cause.StaleState, err).WithRemedy("find the program that keeps removing them")
	}
	return cause.Wrap(cause.BinaryBroken, err).WithRemedy("check that iptables-restore is the real program, and that no security policy keeps it from reading its input")
}

// difference says how the entries fall short of the plan, if they do.
func difference(plan Plan, own []Entry) string {
	want, have := IndexOf(plan.Forwards), IndexOf(ForwardsOf(own))
	for _, f := range plan.Forwards {
		wanted, _ := want.Match(f.Port, f.HostIP)
		found, ok := have.Match(f.Port, f.HostIP)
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
	for _, f := range ForwardsOf(own) {
		if want[f.Port] == nil {
			return fmt.Sprintf("%s is not in the request", f)
		}
	}
	// Conditions can be any match, so only their presence is compared.
	// Stock keeps its nftables ones in shared chains.
	conditions, key := plan.Conditions()
	traceless := own[0].Store == Nftables && own[0].IsStock() || mayLeaveNoMatch(conditions)
	if !own[0].Conditional && !traceless {
		return key + " is not applied"
	}
	return ""
}

// mayLeaveNoMatch is true if there are no conditions, if they only count, or if one names every address or interface.
func mayLeaveNoMatch(conditions []string) bool {
	words := strings.Fields(strings.Join(conditions, " "))
	return !slices.ContainsFunc(words, isMoreThanACounter) || slices.ContainsFunc(words, isWildcard)
}

// isMoreThanACounter is false of each word of "counter packets 0 bytes 0".
func isMoreThanACounter(word string) bool {
	return !slices.Contains([]string{"counter", "packets", "bytes", ""}, strings.Trim(word, "0123456789"))
}

// isWildcard is true of the interface "+" and of an address with an empty mask.
func isWildcard(word string) bool {
	_, mask, _ := strings.Cut(word, "/")
	return word == "+" || mask == "0" || mask == "0.0.0.0" || mask == "::"
}
