package hostport

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Sources is a set of kinds of client.
type Sources uint8

// The kinds of client.
const (
	FromSubnet Sources = 1 << iota
	FromLocalhost
	FromElsewhere
)

// SourcesIn tells which clients a rule's source match selects.
func SourcesIn(source netip.Prefix) Sources {
	switch {
	case !source.IsValid():
		return FromSubnet | FromLocalhost | FromElsewhere
	case source.Addr().IsLoopback():
		return FromLocalhost
	}
	return FromSubnet
}

// DNATRule is a mapping in one family, as rules carry it out.
type DNATRule struct {
	Port
	// HostIP is zero for every local address.
	HostIP      netip.Addr
	Target      netip.AddrPort
	Masquerades Sources
}

func (f DNATRule) String() string {
	if f.HostIP.IsValid() {
		return fmt.Sprintf("%s/%s", netip.AddrPortFrom(f.HostIP, f.Number), f.Protocol)
	}
	return f.Port.String()
}

// Run is a series of DNAT rules that differ only in that both their ports count up.
type Run struct {
	DNATRule
	Count int
}

// String tells any two runs apart, for digests.
func (r Run) String() string { return fmt.Sprintf("%d from %s to %s", r.Count, r.DNATRule, r.Target) }

// Runs folds DNAT rules into as few runs as it can.
func Runs(dnats []DNATRule) (runs []Run) {
	dnats = slices.Clone(dnats)
	slices.SortStableFunc(dnats, func(a, b DNATRule) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP), a.Target.Addr().Compare(b.Target.Addr()), cmp.Compare(a.Number, b.Number))
	})
	var next DNATRule
	for _, f := range slices.Compact(dnats) {
		if len(runs) == 0 || f != next {
			runs = append(runs, Run{DNATRule: f})
		}
		runs[len(runs)-1].Count++
		next = f
		next.Number, next.Target = f.Number+1, netip.AddrPortFrom(f.Target.Addr(), f.Target.Port()+1)
	}
	return runs
}

// Span writes count ports from first: "80" or "20000-20099".
func Span(first uint16, count int) string {
	if count == 1 {
		return fmt.Sprint(first)
	}
	return fmt.Sprintf("%d-%d", first, int(first)+count-1)
}

// Brief names the host ports of DNAT rules for a message.
func Brief(dnats []DNATRule) string {
	const most = 5
	var names []string
	for _, run := range Runs(dnats) {
		name := Span(run.Number, run.Count) + "/" + run.Protocol.String()
		if len(names) > most {
			names[most] = "and more"
			break
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}
