package soak

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

func TestKernelFollowsTheModelThroughRandomCallsAndFaults(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		steps, seed := n.Setting("SOAK_STEPS", 250), n.Setting("SOAK_SEED", 1)
		s := newSoak(n, seed)
		defer s.report(seed)
		for s.step = 1; s.step <= steps; s.step++ {
			s.takeStep()
			s.verify()
		}
		s.sweep()
	})
}

// soak is one run on one node.
type soak struct {
	*testbed.Node
	model
	dice *rand.Rand
	step int

	node, lan *wire.Netns
	prober    *wire.Prober

	// broken names what covers /usr/sbin; empty while iptables works.
	broken testbed.Sbin
	// kernel is as the last verify saw it.
	kernel    testbed.NATListing
	listings  map[testbed.Store]listing
	netfilter netfilter.Conn
	// saved has the attachments in the saved ruleset, as they were then; nil if there is none.
	saved map[*attachment]attachment
	// usual is how long each kind of call has been taking, so that kills fall inside it.
	usual map[string]time.Duration

	history []string
	tally   map[string]int
}

func newSoak(n *testbed.Node, seed int) *soak {
	s := &soak{
		Node: n, dice: rand.New(rand.NewPCG(uint64(seed), 0)),
		node: wire.Open(n.T, "/proc/self/ns/net"), lan: wire.Open(n.T, n.Client.Netns), prober: wire.NewProber(n.T),
		usual: map[string]time.Duration{}, tally: map[string]int{}, listings: map[testbed.Store]listing{},
	}
	for _, r := range []role{primary, secondLink, secondNetwork} {
		s.node.AddBridge(r.bridge)
	}
	s.hasTwoStores = s.Store != testbed.Nftables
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
		{50, func() { s.run(s.anyWeather(), s.moreCalls(nil, 1)...) }},
		{22, func() { s.run(s.anyWeather(), s.moreCalls(nil, 2+s.dice.IntN(5))...) }},
		{6, s.stockCalls},
		{3, s.crashPod},
		{5, s.replacePod},
		{1, s.unmountNetns},
		{4, s.damageFile},
		{3, s.flipBinaries},
		{2, s.reloadFirewall},
		{3, s.saveOrLoad},
		{3, s.sweep},
	})()
}

func (s *soak) note(format string, values ...any) {
	s.history = append(s.history, fmt.Sprintf("%5d %s", s.step, fmt.Sprintf(format, values...)))
}

func (s *soak) report(seed int) {
	if !s.Failed() {
		s.Logf("seed %d, %d steps, %d packets: %v", seed, s.step-1, s.prober.Sent, s.tally)
		return
	}
	last := func(lines []string, count int) string { return strings.Join(lines[max(0, len(lines)-count):], "\n") }
	s.Logf("SOAK_SEED=%d failed at step %d. The last steps:\n%s\n\nThe end of the log:\n%s\nThe kernel:\n%s",
		seed, s.step, last(s.history, 60), last(strings.Split(s.Log(), "\n"), 25), s.Rules(testbed.Legacy)+s.Sh("nft list ruleset"))
}
