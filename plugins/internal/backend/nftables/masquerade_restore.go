package nftables

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/expr"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Masquerades is a change to the table in which bridge and ptp keep the rules for "ipMasq".
type Masquerades struct {
	*Transaction
	// sources are by the start of the rules' comments. That of an IPv6 rule is zero, since the table is of both families.
	sources map[string][]netip.Addr
	// hooked is true if packets reach the pods' rules.
	hooked, hasChecks, hasHook bool
}

// ReadMasquerades returns a change that is still empty.
func (b Backend) ReadMasquerades(ctx context.Context) (*Masquerades, error) {
	table := b.table(netfilter.Inet, masqTable)
	m := &Masquerades{Transaction: NewTransaction(table), sources: map[string][]netip.Addr{}}
	checks, err := table.Chain(ctx, masqChecksChain)
	if err != nil {
		return m, err
	}
	if m.hasChecks = checks != nil; m.hasChecks {
		m.hooked = checks.References > 0
		for _, rule := range checks.Rules {
			owner, _, _ := strings.Cut(rule.Comment, ",")
			m.sources[owner] = append(m.sources[owner], rule.Source.Addr())
		}
	}
	m.hasHook, err = table.Has("postrouting")
	return m, err
}

// Ensure adds what the attachment lacks, and reports whether it lacked anything.
func (m *Masquerades) Ensure(id hostport.ID, addresses []netip.Prefix) (lacked bool) {
	if !m.hooked && len(m.messages) == 0 {
		m.addHook()
	}
	owner := masqueradeOwner(id)
	comment := fmt.Sprintf("%s, net: %s, if: %s, id: %s", owner, id.Network, id.Interface, id.Container)
	comment = fmt.Sprintf("%.*s", longestComment, strings.ReplaceAll(comment, `"`, ""))
	present := slices.Clone(m.sources[owner])
	for _, pod := range addresses {
		address := pod.Addr()
		isPods := func(source netip.Addr) bool { return source == address || !source.IsValid() && address.Is6() }
		if i := slices.IndexFunc(present, isPods); i >= 0 {
			present = slices.Delete(present, i, i+1)
			continue
		}
		lacked = true
		clauses := []clause{inFamilyOf(address), sourceIn(hostport.Only(address)), destOutside(pod.Masked()), masquerade}
		m.appendRule(masqChecksChain, rule{clauses, comment})
	}
	return lacked || !m.hooked
}

func (m *Masquerades) addHook() {
	m.addTable()
	if !m.hasChecks {
		m.addChain(chain{name: masqChecksChain})
	}
	skip := func(subnet string) rule {
		multicast := netip.MustParsePrefix(subnet)
		return ruleOf(inFamilyOf(multicast.Addr()), destIn(multicast), returnToCaller)
	}
	toChecks := newClause("goto "+masqChecksChain, &expr.Verdict{Kind: expr.VerdictGoto, Chain: masqChecksChain})
	m.writeChain(sourceNAT("postrouting"), m.hasHook, skip("224.0.0.0/4"), skip("ff00::/8"), ruleOf(toChecks))
}
