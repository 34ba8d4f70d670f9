package soak

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestKernelFollowsTheModelThroughRandomCallsAndFaults(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		steps, seed := setting(n, "SOAK_STEPS", "250"), setting(n, "SOAK_SEED", "1")
		s := newSoak(n, seed)
		defer s.report(seed)
		for s.step = 1; s.step <= steps; s.step++ {
			s.takeStep()
			s.verify()
		}
		s.sweep()
	})
}

func setting(n *testbed.Node, name, fallback string) int {
	value, err := strconv.Atoi(cmp.Or(os.Getenv(name), fallback))
	if err != nil {
		n.Fatalf("%s: %v", name, err)
	}
	return value
}

// soak is one run on one node.
type soak struct {
	*testbed.Node
	model
	dice *rand.Rand
	step int

	// broken names what covers /usr/sbin; empty while iptables works.
	broken testbed.Sbin
	// kernel is as the last verify saw it.
	kernel testbed.NATListing
	// usual is how long each kind of call has been taking, so that kills fall inside it.
	usual map[string]time.Duration

	history []string
	tally   map[string]int
}

func newSoak(n *testbed.Node, seed int) *soak {
	s := &soak{
		Node: n, model: newModel(n), dice: rand.New(rand.NewPCG(uint64(seed), 0)),
		usual: map[string]time.Duration{}, tally: map[string]int{},
	}
	s.prepareFaults()
	return s
}

// choice is something to pick, as often as its weight says.
type choice[T any] struct {
	weight int
	value  T
}

func pick[T any](s *soak, choices []choice[T]) T {
	var urn []T
	for _, c := range choices {
		for range c.weight {
			urn = append(urn, c.value)
		}
	}
	return oneOf(s, urn)
}

// oneOf returns the zero value if there is none.
func oneOf[T any](s *soak, items []T) (item T) {
	if len(items) > 0 {
		item = items[s.dice.IntN(len(items))]
	}
	return item
}

func (s *soak) oneIn(n int) bool { return s.dice.IntN(n) == 0 }

func (s *soak) takeStep() {
	pick(s, []choice[func()]{
		{50, func() { s.run(s.anyWeather(), s.anyCalls(1)...) }},
		{22, func() { s.run(s.anyWeather(), s.anyCalls(2+s.dice.IntN(5))...) }},
		{4, s.stockAdds},
		{3, s.stockDeletes},
		{4, s.crashPod},
		{4, s.damageFile},
		{4, s.flipBinaries},
		{3, s.reloadFirewall},
		{3, s.sweep},
	})()
}

func (s *soak) note(format string, values ...any) {
	s.history = append(s.history, fmt.Sprintf("%5d %s", s.step, fmt.Sprintf(format, values...)))
}

func (s *soak) report(seed int) {
	if !s.Failed() {
		s.Logf("seed %d, %d steps: %v", seed, s.step-1, s.tally)
		return
	}
	last := func(lines []string, count int) string { return strings.Join(lines[max(0, len(lines)-count):], "\n") }
	s.Logf("SOAK_SEED=%d failed at step %d. The last steps:\n%s\n\nThe end of the log:\n%s\nThe kernel:\n%s",
		seed, s.step, last(s.history, 60), last(strings.Split(s.Log(), "\n"), 25), s.Rules())
}
