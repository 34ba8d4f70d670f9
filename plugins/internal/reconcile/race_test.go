package reconcile_test

import (
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Each story here stops repair or GC at a known step, runs the real plugin, and goes on.

var web = testbed.Map(8080, 80)

func open(n *testbed.Node) *inventory.Source {
	source := inventory.Open(inventory.Options{ConfDir: "/run/net.d"}, state.ReadWrite, logging.New(io.Discard))
	n.Cleanup(source.Close)
	return source
}

// racing is a store that runs a step around its first read of IPv6, which is the last table of a snapshot.
type racing struct {
	hostport.Backend
	step func()
}

func (b racing) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	if family == xtables.IPv6 {
		defer b.step()
	}
	return b.Backend.Read(ctx, family, query)
}

// afterKernelRead opens the node, and runs the step after the first snapshot has read the rules.
func afterKernelRead(n *testbed.Node, step func()) *inventory.Source {
	source := open(n)
	last := &source.Ports.Backends[len(source.Ports.Backends)-1]
	*last = racing{*last, sync.OnceFunc(step)}
	return source
}

// syncAround runs the step after a Sync of the whole node has made its first plan, and before it has any lock.
func syncAround(n *testbed.Node, in reconcile.Intent, step func()) {
	var once sync.Once
	in.Patience = time.Minute
	in.Spare = func(*reconcile.Attachment) bool {
		once.Do(step)
		return false
	}
	open(n).Ports.Sync(n.Context(), reconcile.Scope{All: true}, in)
}

func TestPodThatIsAddedAgainAfterTheSnapshotIsNotRemoved(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		pod.Kill()
		syncAround(n, reconcile.Intent{}, func() { n.Add(n.Successor("a", pod), web) })
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestRulesThatGetARecordAfterTheSnapshotAreNotRemoved(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Sh("rm " + testbed.DataDir + "/records/*")
		hasNoRecord := func(a *reconcile.Attachment) bool { return a.Record == nil }
		syncAround(n, reconcile.Intent{Delete: hasNoRecord}, func() { n.Add(pod, web) })
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestGCSparesAPodThatIsAddedAfterTheRuntimeMadeItsList(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		earlier := n.Pod("earlier")
		n.Add(earlier, testbed.Map(8081, 80))
		source := afterKernelRead(n, func() { n.Add(n.Pod("later"), web) })
		n.Must(source.Ports.GC(n.Context(), testbed.Network, []hostport.ID{}))
		n.Client.Expect(testbed.TCP(8080), "later:80")
		testbed.Equal(n, "holds the earlier pod", n.Holds(earlier), false)
	})
}

func TestPodWhoseDelHasBegunIsNotRestored(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.ReloadFirewall()
		syncAround(n, reconcile.Intent{KeepStale: true}, func() {
			// The DEL runs out of time while it waits for the lock, which leaves it pending.
			unlock, _ := open(n).Ports.State.TryLock(state.LockOf(udpAttachment(pod).ID))
			n.Del(pod, web, testbed.Config(`"teardownTimeout": "2s"`))
			unlock()
		})
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestPodThatIsDeletedOrChangedAfterTheSnapshotIsNotRestored(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		deleted, changed, same := n.Pod("deleted"), n.Pod("changed"), n.Pod("same")
		n.Add(deleted, web)
		n.Add(changed, testbed.Map(8081, 80))
		n.Add(same, testbed.Map(8083, 80))
		n.ReloadFirewall()
		syncAround(n, reconcile.Intent{}, func() {
			n.Del(deleted, web)
			n.Add(changed, testbed.Map(8082, 80))
		})
		for port, want := range map[int]string{8080: testbed.Nobody, 8081: testbed.Nobody, 8082: "changed:80", 8083: "same:80"} {
			n.Client.Expect(testbed.TCP(port), want)
		}
	})
}

func TestRestoredPodStaysBehindOneThatIsAddedAfterTheSnapshot(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("older"), web)
		n.ReloadFirewall()
		syncAround(n, reconcile.Intent{}, func() { n.Add(n.Pod("newer"), web) })
		n.Client.Expect(testbed.TCP(8080), "newer:80")
	})
}

func TestRestoredPodsStayBehindOneThatIsAddedAfterTheLastSnapshotOfAKilledSync(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		oldest := n.Pod("oldest")
		n.Add(oldest, web)
		n.Add(n.Pod("older"), web)
		n.ReloadFirewall()
		n.Add(n.Pod("other"), testbed.Map(8081, 80)) // it restores the shared rules, so no call needs the node lock

		ctx, kill := context.WithCancel(n.Context())
		defer kill()
		snapshots := 0
		race := func(a *reconcile.Attachment) bool {
			if a.ID.Container != oldest.ID {
				return false
			}
			if snapshots++; snapshots == 2 { // the first is taken before the locks
				n.Add(n.Pod("newer"), web)
			}
			if a.Installed != nil {
				kill()
			}
			return false
		}
		open(n).Ports.Sync(ctx, reconcile.Scope{All: true}, reconcile.Intent{Spare: race, Patience: time.Minute})
		testbed.Equal(n, "holds the oldest pod", n.Holds(oldest), true)
		n.Client.Expect(testbed.TCP(8080), "newer:80")
	})
}

func TestSyncWaitsForABusyPodWhosePortItsWriteHasTaken(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		n.Add(older, web, testbed.Config(`"backend": "nftables"`))
		n.Sh("nft delete table ip cni_hostport")
		n.Add(newer, web)
		// The newer pod is busy until the older one's rules have been read back.
		wasReadBack := false
		isBusy := func(a *reconcile.Attachment) bool {
			if a.ID.Container != newer.ID {
				return false
			}
			defer func() { wasReadBack = n.Holds(older) }()
			return !wasReadBack
		}
		open(n).Ports.Sync(n.Context(), reconcile.Scope{All: true}, reconcile.Intent{Spare: isBusy, Patience: time.Minute})
		n.Client.Expect(testbed.TCP(8080), "newer:80")
	})
}

func TestRestoredPodPassesItsOwnLaterNetworkThatIsAddedAfterTheSnapshot(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web)
		n.ReloadFirewall()
		syncAround(n, reconcile.Intent{}, func() { n.Add(pod, testbed.Map(8080, 81), testbed.Config(`"name": "later"`)) })
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestPodsThatComeAndGoDuringASnapshotAreNotCalledDamaged(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		going, changing := n.Pod("going"), n.Pod("changing")
		n.Add(going, web)
		n.Add(changing, testbed.Map(8081, 80))
		inv := afterKernelRead(n, func() {
			n.Del(going, web)
			n.Add(changing, testbed.Map(8082, 80))
			n.Add(n.Pod("coming"), testbed.Map(8083, 80))
		}).Snapshot(n.Context())
		testbed.Equal(n, "attachments", len(inv.Attachments), 3)
		testbed.Equal(n, "tasks", len(inv.Plan.ToDo()), 0)
	})
}

func TestAddStaysBehindANewerPodThatIsAddedToAnotherStoreAfterTheSnapshot(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		// With the shared rules in place, the older pod's ADD takes no node lock, after which it would look again.
		n.Add(n.Ghost("first"), testbed.Map(9090, 80))
		n.Add(n.Ghost("second"), testbed.Map(9091, 80), testbed.Config(`"backend": "nftables"`))
		older := n.Pod("older")
		source := afterKernelRead(n, func() { n.Add(n.Pod("newer"), web.UDP()) })

		_, err := source.Ports.Add(n.Context(), hostport.Nftables, udpAttachment(older), pod.Sandbox{Netns: older.Netns})
		n.Must(err)
		n.Client.Expect(testbed.UDP(8080), "newer:80")
	})
}
