package hostport

import (
	"fmt"
	"slices"
	"strings"
)

// Difference says how installed rules fall short of the desired ones, if they do.
func (p DesiredRules) Difference(own InstalledRules) string {
	want, have := IndexOf(p.DNATRules), IndexOf(own.DNATRules)
	for _, f := range p.DNATRules {
		wanted, _ := want.Match(f.Port, f.HostIP)
		found, ok := have.Match(f.Port, f.HostIP)
		// Stock does not put a mapping for one address ahead of one for all.
		if i := slices.IndexFunc(have[f.Port], func(h DNATRule) bool { return h.HostIP == f.HostIP }); i >= 0 && own.IsStock() {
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
	for _, f := range own.DNATRules {
		if want[f.Port] == nil {
			return fmt.Sprintf("%s is not in the request", f)
		}
	}
	return ""
}

// IsDoubledBy reports whether the rules are installed twice, as after a kill between the two transactions of a rewrite.
func (p DesiredRules) IsDoubledBy(own InstalledRules) bool {
	return !own.IsStock() && own.Admitted > len(p.Mappings)
}

// LacksConditions compares only their presence, since they can be any match. Stock keeps its nftables ones in shared chains.
func (p DesiredRules) LacksConditions(own InstalledRules) bool {
	conditions, _ := p.Conditions()
	traceless := own.Store == Nftables && own.IsStock() || len(p.DNATRules) == 0 || mayLeaveNoMatch(conditions)
	return !own.Conditional && !traceless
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
