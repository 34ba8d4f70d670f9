package reconcile

import (
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// These tests run Decide on every small world, with the rules in memory.

type role uint8

const (
	running role = iota
	adding
	busy
	dead
	pending
	unrecorded
)

// member is one of a world's three attachments. A later one is newer.
type member struct {
	role  role
	ports []uint16
	// store is the one in its record.
	store hostport.Store
	// isAdded is true once a member that is being added has had its rules written.
	isAdded bool
}

var stores = []hostport.Store{hostport.Nftables, hostport.Legacy}

// world is a node: its attachments, each store's rules as the members' numbers, and its fences.
type world struct {
	members [3]member
	rules   map[hostport.Store][]int
	fences  map[netip.Addr]fence
	// broken is a store that refuses every change.
	broken   hostport.Store
	attempts [3]Attempts
}

// fence keeps its digest, which takes long to work out.
type fence struct {
	hostport.Fence
	digest string
}

func (w *world) String() string {
	return fmt.Sprintf("%+v rules %v broken %q", w.members, w.rules, w.broken)
}

// key tells apart the worlds that a new process can.
func (w *world) key() string {
	var key []byte
	for i, m := range w.members {
		key = append(key, byte(m.role), m.store[0], byte(len(m.ports)), byte(m.ports[0]))
		key = strconv.AppendBool(key, m.isAdded)
		key = strconv.AppendBool(key, w.fences[addressOf(i)].Address.IsValid())
		key = append(key, byte(slices.Index(w.rules[stores[0]], i)), byte(slices.Index(w.rules[stores[1]], i)))
	}
	return string(key) + string(w.broken)
}

// restarted is the world as a new process finds it.
func (w *world) restarted() *world {
	again := &world{members: w.members, rules: maps.Clone(w.rules), fences: maps.Clone(w.fences), broken: w.broken}
	for i := range again.attempts {
		again.attempts[i] = Attempts{Written: map[Table]bool{}, Refused: map[Operation]error{}}
	}
	return again
}

var broken = cause.New(cause.BinaryBroken, "broken")

func addressOf(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 88, 0, byte(2 + i)}) }

func (w *world) attachment(i int) *Attachment {
	m, id := w.members[i], hostport.ID{Network: "pods", Container: string(rune('a' + i)), Interface: "eth0"}
	request := hostport.Attachment{ID: id, Addresses: []netip.Prefix{netip.PrefixFrom(addressOf(i), 16)}}
	for _, port := range m.ports {
		request.Mappings = append(request.Mappings, hostport.Mapping{Protocol: hostport.TCP, HostPort: port, ContainerPort: 80})
	}
	age, owner := time.Duration(1+i), hostport.Owner{Network: "pods", Container: hostport.RuleID(id.Container), Interface: "eth0"}
	a := &Attachment{
		ID: id, Record: &state.Record{Request: request, Joined: age, Age: state.Age{Rank: age}, Outcome: state.Added, Store: m.store}, Desired: request.Desired(),
		Pod: Pod{ID: id, Addresses: []netip.Addr{addressOf(i)}, Since: age}, Liveness: pod.Liveness{Life: pod.Alive},
		Busy: m.role == busy, Adding: m.role == adding, Attempts: w.attempts[i],
	}
	for _, store := range stores {
		if position := slices.Index(w.rules[store], i); position >= 0 {
			rules := hostport.InstalledRules{Store: store, Family: xtables.IPv4, Owner: owner, DNATRules: a.Desired[0].DNATRules, Ref: i}
			a.Installed = append(a.Installed, Installed{InstalledRules: rules, Position: position})
		}
	}
	switch {
	case m.role == adding && !m.isAdded:
		a.Record.Outcome = state.Adding
	case m.role == dead:
		a.Liveness.Life = pod.Dead
	case m.role == pending:
		a.Pending = &state.PendingTeardown{Key: id, Value: state.Pending[state.Teardown]{Attempts: 1}}
	case m.role == unrecorded:
		a.Record, a.Desired, a.RuleOwner, a.Liveness.Life = nil, nil, owner, pod.Unknown
	}
	return a
}

// observe takes a snapshot of some of the members.
func (w *world) observe(scope ...int) Snapshot {
	s := Snapshot{Tables: []Table{{stores[0], xtables.IPv4}, {stores[1], xtables.IPv4}}, Fences: map[netip.Addr]hostport.InstalledFence{}}
	for _, i := range scope {
		s.Attachments = append(s.Attachments, w.attachment(i))
		if fence, ok := w.fences[addressOf(i)]; ok {
			s.Fences[addressOf(i)] = hostport.InstalledFence{Digest: fence.digest}
		}
	}
	return s
}

func numberOf(part Part) int { return int(part.ID.Container[0] - 'a') }

// apply is the in-memory back end, and as much of Sync as it needs.
func (w *world) apply(step Step) {
	for _, raised := range step.Raise {
		w.fences[raised.Address] = fence{raised, raised.Digest()}
	}
	for _, address := range step.Lift {
		delete(w.fences, address)
	}
	const head, end = -1, -2
	behind, before := map[int][]int{}, w.rules[step.Store]
	for _, part := range step.Parts {
		i := numberOf(part)
		if part.Insert != nil {
			w.members[i].store = part.Store
		}
		if step.Store == w.broken {
			part.Refused[step.Operation] = broken
			continue
		}
		before = slices.DeleteFunc(slices.Clone(before), func(other int) bool { return other == i })
		for _, insertion := range part.Insert {
			anchor := head
			if insertion.Last {
				anchor = end
			} else if insertion.Behind != nil {
				anchor = insertion.Behind.Ref
			}
			behind[anchor], w.members[i].isAdded = append(behind[anchor], i), true
		}
	}
	after := behind[head]
	for _, i := range before {
		after = append(append(after, i), behind[i]...)
	}
	w.rules[step.Store] = append(after, behind[end]...)
}

// converge calls stepped after each step, and reports whether the plan came to be empty.
func (w *world) converge(t *testing.T, stepped func()) bool {
	for range mostFenceCommits {
		steps := Decide(w.observe(0, 1, 2)).Steps
		if len(steps) == 0 {
			return true
		}
		before := &world{members: w.members, rules: maps.Clone(w.rules), fences: maps.Clone(w.fences), broken: w.broken}
		w.apply(steps[0])
		expectNoHarm(t, before, w)
		stepped()
	}
	return false
}

const nobody = -1

// answers returns the members that a packet to the port may reach.
func (w *world) answers(port uint16) (members []int) {
	for _, store := range stores {
		first := slices.IndexFunc(w.rules[store], func(i int) bool { return slices.Contains(w.members[i].ports, port) })
		if first < 0 || len(members) > 0 && len(w.fences) > 0 {
			continue
		}
		i := w.rules[store][first]
		if fence := w.fences[addressOf(i)]; fence.Stale != nil && fence.Wanted == nil {
			i = nobody
		}
		members = append(members, i)
	}
	return slices.Compact(members)
}

// worlds yields each role for each member, with its rules in each store or in none, in each order, beside a store that may be broken.
func worlds(ports [3][]uint16) iter.Seq[*world] {
	type situation struct {
		role      role
		store     hostport.Store
		installed hostport.Store
	}
	situations := []situation{{pending, hostport.Legacy, hostport.Legacy}}
	for _, store := range stores {
		situations = append(situations, situation{dead, store, store}, situation{busy, store, store}, situation{unrecorded, store, store},
			situation{running, store, store}, situation{running, store, ""})
	}
	situations = append(situations, situation{running, stores[0], stores[1]}, situation{busy, stores[0], stores[1]})
	newest := append(slices.Clone(situations), situation{adding, hostport.Legacy, ""}, situation{adding, hostport.Nftables, hostport.Legacy})
	return func(yield func(*world) bool) {
		for number := range len(situations) * len(situations) * len(newest) {
			chosen := [3]situation{situations[number%len(situations)], situations[number/len(situations)%len(situations)], newest[number/len(situations)/len(situations)]}
			seen := map[string]bool{}
			for _, order := range [][3]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
				w := &world{rules: map[hostport.Store][]int{}, fences: map[netip.Addr]fence{}}
				for _, i := range order {
					w.members[i] = member{role: chosen[i].role, ports: ports[i], store: chosen[i].store}
					if store := chosen[i].installed; store != "" {
						w.rules[store] = append(w.rules[store], i)
					}
				}
				if layout := fmt.Sprint(w.rules); !seen[layout] {
					seen[layout] = true
					for _, w.broken = range []hostport.Store{"", hostport.Legacy} {
						if !yield(w.restarted()) {
							return
						}
					}
				}
			}
		}
	}
}

func forEachWorld(t *testing.T, test func(*testing.T, *world)) {
	for name, ports := range map[string][3][]uint16{
		"one port":            {{1}, {1}, {1}},
		"the oldest has both": {{1, 2}, {1}, {2}},
		"the second has both": {{1}, {1, 2}, {2}},
		"the newest has both": {{1}, {2}, {1, 2}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for w := range worlds(ports) {
				if test(t, w); t.Failed() {
					return
				}
			}
		})
	}
}

func TestEveryWorldComesRightWhereverItsSyncIsKilled(t *testing.T) {
	usual := debug.SetGCPercent(1000) // the worlds are small and short-lived
	t.Cleanup(func() { debug.SetGCPercent(usual) })
	var seen sync.Map
	forEachWorld(t, func(t *testing.T, w *world) {
		start := w.restarted()
		var killed []*world
		kill := func() {
			if _, isKnown := seen.LoadOrStore(w.key(), true); !isKnown {
				killed = append(killed, w.restarted())
			}
		}
		if !w.converge(t, kill) {
			t.Fatalf("%s does not converge", start)
		}
		expectRight(t, start, w)
		for _, again := range killed {
			if !again.converge(t, func() {}) {
				t.Fatalf("%s does not converge after a kill", start)
			}
			expectRight(t, start, again)
		}
		second := w.restarted()
		if steps := Decide(second.observe(0, 1, 2)).Steps; w.broken == "" && steps != nil {
			t.Errorf("%s came to %s, and a second run has the steps %+v", start, w, steps)
		}
		if w.broken != "" && second.converge(t, func() {}) && second.key() != w.key() {
			t.Errorf("%s came to %s, and a second run to %s", start, w, second)
		}
	})
}

// expectNoHarm follows each step, since a kill can make it the last. A port that was at its newest pod goes to no older one.
// Only a pod in nftables can be put ahead of another store, so one that is busy in iptables has to be waited for.
func expectNoHarm(t *testing.T, before, after *world) {
	t.Helper()
	for _, port := range []uint16{1, 2} {
		newest := nobody
		for i, m := range after.members {
			if slices.Contains(m.ports, port) && m.role != dead && m.role != pending {
				newest = i
			}
		}
		if newest == nobody || after.members[newest].role == unrecorded || !slices.Equal(before.answers(port), []int{newest}) {
			continue
		}
		if after.members[newest].role == busy && !slices.Contains(after.rules[hostport.Nftables], newest) {
			continue
		}
		isOlder := func(i int) bool { return i != nobody && i != newest && after.members[i].role <= busy }
		if got := after.answers(port); slices.ContainsFunc(got, isOlder) {
			t.Errorf("one step took %s to %s, where port %d may reach %v and not %d", before, after, port, got, newest)
		}
	}
}

func expectRight(t *testing.T, start, w *world) {
	t.Helper()
	for i, m := range w.members {
		if fence := w.fences[addressOf(i)]; m.role <= busy && fence.Stale != nil && fence.Wanted == nil {
			t.Errorf("%s came to %s, which has fenced the running member %d", start, w, i)
		}
		for _, store := range stores {
			had, has := slices.Contains(start.rules[store], i), slices.Contains(w.rules[store], i)
			if (m.role == busy || m.role == unrecorded) && had != has {
				t.Errorf("%s came to %s, which has not kept member %d", start, w, i)
			}
			if (m.role == dead || m.role == pending) && has && store != w.broken {
				t.Errorf("%s came to %s, which has not removed member %d", start, w, i)
			}
		}
	}
	for _, port := range []uint16{1, 2} {
		// Rules that may not be touched can keep a port from any pod but one that is being added.
		winner, isOpen := nobody, false
		for i, m := range w.members {
			if slices.Contains(m.ports, port) && m.role <= adding {
				winner = i
			}
			isOpen = isOpen || m.role == busy || m.role == unrecorded
		}
		isOpen = isOpen && (winner == nobody || w.members[winner].role != adding)
		for _, got := range w.answers(port) {
			if isGone := got != nobody && (w.members[got].role == dead || w.members[got].role == pending); isGone || got != winner && !isOpen {
				t.Errorf("%s came to %s, where port %d may reach %d and not %d", start, w, port, got, winner)
			}
		}
		if winner != nobody && w.answers(port) == nil {
			t.Errorf("%s came to %s, where port %d is closed", start, w, port)
		}
	}
}

func TestAScopedPlanIsItsPartOfTheFullPlan(t *testing.T) {
	describe := func(p *Plan) (steps []string) {
		for _, step := range p.Steps {
			for _, part := range step.Parts {
				if numberOf(part) == 1 {
					continue
				}
				steps = append(steps, fmt.Sprint(step.Operation, numberOf(part), part.Remove))
				for _, insertion := range part.Insert {
					steps = append(steps, fmt.Sprint(insertion.Last, insertion.Behind))
				}
			}
			for _, fence := range step.Raise {
				if fence.Address != addressOf(1) {
					steps = append(steps, fmt.Sprint(fence))
				}
			}
		}
		return steps
	}
	for w := range worlds([3][]uint16{{1}, {2}, {1}}) {
		if full, scoped := describe(Decide(w.observe(0, 1, 2))), describe(Decide(w.observe(0, 2))); !slices.Equal(full, scoped) {
			t.Fatalf("in %s the full plan has %q, and the scoped one %q", w, full, scoped)
		}
	}
}
