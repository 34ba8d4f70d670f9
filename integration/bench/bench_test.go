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
	{"whole-chain", []testbed.Store{testbed.Legacy, testbed.IptablesNFT}, wholeChain},
	{"busy-node", []testbed.Store{testbed.Legacy, testbed.IptablesNFT}, busyNode},
	{"burst", testbed.Stores, burst},
	{"many-ports", testbed.Stores, manyPorts},
	{"growth", testbed.Stores, portGrowth},
	{"all-ports", testbed.Stores, allPorts},
	{"memory", testbed.Stores, memory},
	{"first-packet", []testbed.Store{testbed.Nftables}, firstPacket},
	{"reload", testbed.Stores, reload},
	{"busy-writer", []testbed.Store{testbed.IptablesNFT, testbed.Nftables}, busyWriter},
	{"many-pending", []testbed.Store{testbed.Legacy}, manyPending},
	{"many-pods", testbed.Stores, manyPods},
	{"agent-reload", testbed.Stores, agentReload},
	{"agent-idle", []testbed.Store{testbed.IptablesNFT}, agentIdle},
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
		name, store, oneStore := strings.Cut(strings.ToLower(strings.TrimSpace(name)), ":")
		r, known := byName[name]
		switch {
		case !known:
			t.Fatalf("BENCH: %q is not one of %s", name, strings.Join(slices.Sorted(maps.Keys(byName)), ", "))
		case oneStore && !slices.Contains(r.stores, testbed.Store(store)):
			t.Fatalf("BENCH: %s runs in %v, and not in %q", name, r.stores, store)
		case oneStore:
			r.stores = []testbed.Store{testbed.Store(store)}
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

// line is one line of the table.
type line struct{ work, ours, against, result string }

func (b *bench) print(l line) {
	if b.timed {
		b.Logf("| %s |", strings.Join([]string{l.work, string(b.Store), l.ours, l.against, l.result}, " | "))
	}
}

// compare prints a line for each verb.
func (b *bench) compare(work string, times samples) {
	for _, verb := range verbs {
		b.versus(work+", "+string(verb), times.median(testbed.Shim, verb), "stock", times.median(testbed.StockPortmap, verb))
	}
}

func (b *bench) versus(work string, ours time.Duration, peer string, theirs time.Duration) {
	result := fmt.Sprintf("%.1f times faster", float64(theirs)/float64(ours))
	if ours > theirs {
		result = fmt.Sprintf("%.1f times slower", float64(ours)/float64(theirs))
	}
	b.print(line{work, show(ours), peer + ": " + show(theirs), result})
}

// grew prints how our own time grew from a lighter load.
func (b *bench) grew(work string, took time.Duration, lighter string, before time.Duration) {
	b.print(line{work, show(took), lighter + ": " + show(before), fmt.Sprintf("%.1f times as long", float64(took)/float64(before))})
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
