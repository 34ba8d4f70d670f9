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

// Forward is a mapping in one family, as rules carry it out.
type Forward struct {
	Port
	// HostIP is zero for every local address.
	HostIP      netip.Addr
	Target      netip.AddrPort
	Masquerades Sources
}

func (f Forward) String() string {
	if f.HostIP.IsValid() {
		return fmt.Sprintf("%s/%s", netip.AddrPortFrom(f.HostIP, f.Number), f.Protocol)
	}
	return f.Port.String()
}

// Run is forwards that differ only in that both their ports count up.
type Run struct {
	Forward
	Count int
}

// Runs folds forwards into as few runs as it can.
func Runs(forwards []Forward) (runs []Run) {
	forwards = slices.Clone(forwards)
	slices.SortStableFunc(forwards, func(a, b Forward) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP), a.Target.Addr().Compare(b.Target.Addr()), cmp.Compare(a.Number, b.Number))
	})
	var next Forward
	for _, f := range slices.Compact(forwards) {
		if len(runs) == 0 || f != next {
			runs = append(runs, Run{Forward: f})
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

// Brief names the host ports of forwards for a message.
func Brief(forwards []Forward) string {
	const most = 5
	var names []string
	for _, run := range Runs(forwards) {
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
