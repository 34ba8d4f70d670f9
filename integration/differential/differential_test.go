package differential

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// How long a silence lasts before it counts as a fault.
const (
	patience       = 5 * time.Second
	shrinkPatience = 200 * time.Millisecond
)

// mostFailures ends a long run, in which one bug would fail sequence after sequence.
const mostFailures = 3

func TestWhateverWorksUnderStockWorksAndNothingStrays(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		first, runs := n.Setting("DIFFERENTIAL_SEED", 1), n.Setting("DIFFERENTIAL_RUNS", 3)
		p := &player{Node: n, prober: wire.NewProber(n.T)}
		for seed, failures := first, 0; seed < first+runs && failures < mostFailures; seed++ {
			s := newScenario(seed, n.Store)
			if f := p.play(s, patience); f != nil {
				failures++
				s, f = p.shrink(s, f)
				n.Errorf("DIFFERENTIAL_SEED=%d: %s\n%s\n%s\nThe rules:\n%s", seed, f.kind, s, f.detail, f.rules)
			}
		}
		if p.matched == 0 {
			n.Error("stock forwarded no packet, so nothing was compared")
		}
		n.Logf("%d steps and %d packets; %d times stock forwarded one to the same pod", p.steps, p.prober.Sent, p.matched)
	})
}

// player plays scenarios, each on new twins.
type player struct {
	*testbed.Node
	prober         *wire.Prober
	steps, matched int
}

// fault is the first thing that went wrong in a scenario.
type fault struct {
	kind faultKind
	// steps are those that were taken on the way to it.
	steps         []step
	detail, rules string
}

// play returns nil if all is well.
func (p *player) play(s scenario, wait time.Duration) *fault {
	r := p.newRun(s, wait)
	defer r.close()
	var taken []step
	for _, step := range s.steps {
		if !step.take(r) {
			continue
		}
		p.steps, taken = p.steps+1, append(taken, step)
		if r.fault == nil {
			r.sendPackets()
		}
		if r.fault != nil {
			r.fault.steps = taken
			r.ours.Self.Do(func() { r.fault.rules = p.Rules(p.Store) })
			break
		}
	}
	return r.fault
}

// shrink drops each step and key without which the same kind of fault still shows.
func (p *player) shrink(s scenario, f *fault) (scenario, *fault) {
	s.steps = f.steps
	try := func(smaller scenario) {
		if again := p.play(smaller, shrinkPatience); again != nil && again.kind == f.kind {
			s, f = smaller, again
			s.steps = f.steps
		}
	}
	for i := len(s.steps) - 2; i >= 0; i-- {
		if smaller := s; i < len(s.steps) {
			smaller.steps = slices.Delete(slices.Clone(s.steps), i, i+1)
			try(smaller)
		}
	}
	for i := range s.networks {
		for k := len(s.networks[i].keys) - 1; k >= 0; k-- {
			smaller := s
			smaller.networks[i].keys = slices.Delete(slices.Clone(s.networks[i].keys), k, k+1)
			try(smaller)
		}
	}
	return s, f
}

// run is one scenario under way.
type run struct {
	*player
	model
	networks    [networkCount]network
	ours, stock *twin
	wait        time.Duration
	fault       *fault
}

func (p *player) newRun(s scenario, wait time.Duration) *run {
	p.Sh("rm -rf /run/portmap-shim /var/lib/cni /var/log/*")
	return &run{
		player: p, networks: s.networks, wait: wait,
		ours: p.newTwin("ours", sim.CacheDir), stock: p.newTwin("stock", ""),
	}
}

func (r *run) twins() []*twin { return []*twin{r.ours, r.stock} }

func (r *run) close() {
	for _, t := range r.twins() {
		t.close()
	}
}

func (r *run) fail(kind faultKind, format string, values ...any) {
	if r.fault == nil {
		r.fault = &fault{kind: kind, detail: fmt.Sprintf(format, values...)}
	}
}
