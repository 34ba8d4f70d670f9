package soak

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

func TestKernelFollowsTheModelThroughRandomCallsAndFaults(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		steps, seed := n.Setting("SOAK_STEPS", 250), n.Setting("SOAK_SEED", 1)
		s := newSoak(n, seed)
		defer s.report(seed)
		for s.step = 1; s.step <= steps; s.step++ {
			s.takeStep()
		}
		s.sweep()
		s.verifyEnoughWasJudged()
	})
}

// soak is one run on one node.
type soak struct {
	*testbed.Node
	model
	host *sim.Host
	step int
	// dice pick the calls and the faults. The packets have their own, since their number depends on timing.
	dice, packetDice sim.Dice

	// broken names what covers /usr/sbin; empty while iptables works.
	broken testbed.Sbin
	// kernel is as the last verify saw it.
	kernel testbed.NATListing
	lister *testbed.NATLister
	// saved has the rules in the saved ruleset; nil if there is none.
	saved map[rule]int
	// ranAtOnce has the calls of this turn, if there were several.
	ranAtOnce []*call
	// usual is how long each kind of call has been taking, so that kills fall inside it.
	usual map[callKind]time.Duration

	history []string
	tally   map[string]int
	probes  probeCounts
}

func newSoak(n *testbed.Node, seed int) *soak {
	options := sim.Options{
		Prober:         wire.NewProber(n.T),
		ContainerPorts: portRange(firstContainerPort, containerPorts+longestRange),
		CacheDir:       sim.CacheDir,
	}
	s := &soak{
		Node:       n,
		model:      model{turn: 1, stale: map[rule]*staleRule{}},
		host:       sim.NewHost(n, wire.Open(n.T, "/proc/self/ns/net"), wire.Open(n.T, n.Client.Netns), options),
		dice:       sim.NewDice(seed, 0),
		packetDice: sim.NewDice(seed, 1),
		lister:     n.NewNATLister(),
		usual:      map[callKind]time.Duration{},
		tally:      map[string]int{},
	}
	for _, r := range []role{primary, secondLink, secondNetwork} {
		s.host.Self.AddBridge(r.bridge)
	}
	s.prepareTraffic()
	s.prepareFaults()
	return s
}

// takeStep changes something, and verifies the node after each change.
func (s *soak) takeStep() {
	sim.Urn[func()]{}.
		With(50, func() { s.run(s.anyWeather(), s.moreCalls(nil, 1)...) }).
		With(22, func() { s.run(s.anyWeather(), s.moreCalls(nil, 2+s.dice.IntN(5))...) }).
		With(6, s.stockCalls).
		With(3, s.crashPod).
		With(5, s.replacePod).
		With(1, s.unmountNetns).
		With(4, s.damageFile).
		With(3, s.flipBinaries).
		With(2, s.reloadFirewall).
		With(3, s.saveOrLoad).
		With(3, s.sweep).
		Pick(s.dice)()
}

// endTurn follows whatever may have changed a rule or an interface.
func (s *soak) endTurn() {
	s.turn++
	s.verifyRules()
	s.allowForBusyPods()
	s.verifyTraffic()
}

// count notes an event, and counts it for the summary.
func (s *soak) count(kind, format string, values ...any) {
	s.tally[kind]++
	s.history = append(s.history, fmt.Sprintf("%5d turn %d: %s %s", s.step, s.turn, kind, fmt.Sprintf(format, values...)))
}

func (s *soak) report(seed int) {
	if !s.Failed() {
		s.Logf("seed %d, %d steps; %s; %v", seed, s.step-1, s.probes, s.tally)
		return
	}
	last := func(lines []string, count int) string { return strings.Join(lines[max(0, len(lines)-count):], "\n") }
	s.Logf("SOAK_SEED=%d failed at step %d. The last steps:\n%s", seed, s.step, last(s.history, 80))
	s.Logf("The model:\n%s", s.describe())
	s.Logf("The end of the log:\n%s", last(strings.Split(s.Log(), "\n"), 25))
	s.Logf("The records and teardowns:\n%s", s.TrySh("tail -n +1 "+testbed.DataDir+"/*/*.json").Stdout)
	s.Logf("The kernel:\n%s", s.Rules(testbed.Legacy)+s.Sh("nft list ruleset"))
}
