package bench

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// row is one kind of work, and the stores that it applies to.
type row struct {
	name    string
	stores  []testbed.Store
	measure func(*bench)
}

var rows = []row{
	{"one-port", testbed.Stores, onePort},
	{"busy-node", []testbed.Store{testbed.Legacy, testbed.IptablesNFT}, busyNode},
	{"burst", testbed.Stores, burst},
	{"many-ports", testbed.Stores, manyPorts},
	{"growth", testbed.Stores, growth},
	{"all-ports", testbed.Stores, allPorts},
	{"memory", testbed.Stores, memory},
	{"first-packet", []testbed.Store{testbed.Nftables}, firstPacket},
}

func TestEveryTimedCallLeavesTheRightRules(t *testing.T) {
	wanted, timed := selection(t)
	for _, r := range wanted {
		for _, store := range r.stores {
			t.Run(r.name+"-"+string(store), func(t *testing.T) {
				run := testbed.On
				if timed {
					run = testbed.Alone
				}
				run(t, store, func(n *testbed.Node) { r.measure(&bench{n, timed}) })
			})
		}
	}
}

func selection(t *testing.T) (wanted []row, timed bool) {
	names := os.Getenv("BENCH")
	if names == "" || names == "all" {
		return rows, names != ""
	}
	byName := map[string]row{}
	for _, r := range rows {
		byName[r.name] = r
	}
	for name := range strings.SplitSeq(names, ",") {
		r, known := byName[strings.ToLower(strings.TrimSpace(name))]
		if !known {
			t.Fatalf("BENCH: %q is not one of %s", name, strings.Join(slices.Sorted(maps.Keys(byName)), ", "))
		}
		wanted = append(wanted, r)
	}
	return wanted, true
}

// bench is one row on one node.
type bench struct {
	*testbed.Node
	// timed is false in the smoke run.
	timed bool
}

// size shrinks a count of rounds, pods or ports for the smoke run.
func (b *bench) size(full, smoke int) int {
	if b.timed {
		return full
	}
	return smoke
}

// bar is the least that is accepted, and what is aimed at.
type bar struct{ floor, goal float64 }

// line is one line of the table.
type line struct{ work, ours, against, result, floor, goal, reached string }

func (b *bench) print(l line) {
	if b.timed {
		b.Logf("| %s |", strings.Join([]string{l.work, string(b.Store), l.ours, l.against, l.result, l.floor, l.goal, l.reached}, " | "))
	}
}

func reached(floor, goal bool) string {
	switch {
	case goal:
		return "goal"
	case floor:
		return "floor"
	}
	return "**neither**"
}

// compare prints a line for each verb.
func (b *bench) compare(work string, times samples, add, del bar) {
	for i, verb := range verbs {
		want, ours, stock := []bar{add, del}[i], times.median(testbed.Shim, verb), times.median(testbed.StockPortmap, verb)
		ratio := float64(stock) / float64(ours)
		b.print(line{
			work + ", " + string(verb), show(ours), "stock: " + show(stock), fmt.Sprintf("%.1f times faster", ratio),
			fmt.Sprint(want.floor), fmt.Sprint(want.goal), reached(ratio >= want.floor, ratio >= want.goal),
		})
	}
}

func show(d time.Duration) string {
	switch {
	case d >= time.Second:
		return fmt.Sprintf("%.2f s", d.Seconds())
	case d >= time.Millisecond:
		return fmt.Sprintf("%.1f ms", d.Seconds()*1e3)
	}
	return fmt.Sprintf("%.1f µs", d.Seconds()*1e6)
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}
