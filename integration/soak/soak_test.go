package soak

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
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
	dice sim.Dice
	step int

	host *sim.Host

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
		Node: n, dice: sim.NewDice(seed, 0),
		usual: map[string]time.Duration{}, tally: map[string]int{}, listings: map[testbed.Store]listing{},
	}
	options := sim.Options{Prober: wire.NewProber(n.T)}
	for i := range containerPorts + longestRange {
		options.ContainerPorts = append(options.ContainerPorts, firstContainerPort+i)
	}
	s.host = sim.NewHost(n, wire.Open(n.T, "/proc/self/ns/net"), wire.Open(n.T, n.Client.Netns), options)
	for _, r := range []role{primary, secondLink, secondNetwork} {
		s.host.Self.AddBridge(r.bridge)
	}
	s.hasTwoStores = s.Store != testbed.Nftables
	s.prepareFaults()
	return s
}

func (s *soak) takeStep() {
	(sim.Urn[func()]{}).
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

func (s *soak) note(format string, values ...any) {
	s.history = append(s.history, fmt.Sprintf("%5d %s", s.step, fmt.Sprintf(format, values...)))
}

func (s *soak) report(seed int) {
	if !s.Failed() {
		s.Logf("seed %d, %d steps, %d packets: %v", seed, s.step-1, s.host.Prober.Sent, s.tally)
		return
	}
	last := func(lines []string, count int) string { return strings.Join(lines[max(0, len(lines)-count):], "\n") }
	s.Logf("SOAK_SEED=%d failed at step %d. The last steps:\n%s\n\nThe end of the log:\n%s\nThe kernel:\n%s",
		seed, s.step, last(s.history, 60), last(strings.Split(s.Log(), "\n"), 25), s.Rules(testbed.Legacy)+s.Sh("nft list ruleset"))
}
