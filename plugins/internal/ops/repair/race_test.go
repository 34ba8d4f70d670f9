package repair_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Each story here stops repair or GC at a known step, runs the real plugin, and goes on.

var web = testbed.Map(8080, 80)

func open(n *testbed.Node) *inventory.Source {
	source := inventory.Open(inventory.Options{ConfDir: "/run/net.d"}, state.ReadWrite, logging.New(io.Discard))
	n.Cleanup(source.Close)
	return source
}

// interrupted is a store that runs a step before its first read.
type interrupted struct {
	hostport.Backend
	step func()
}

func (b interrupted) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	b.step()
	return b.Backend.Read(ctx, family, query)
}

// beforeKernelRead opens the node, and runs the step after a snapshot has read the records.
func beforeKernelRead(n *testbed.Node, step func()) *inventory.Source {
	source := open(n)
	backends := source.Dirs[0].Ports.Backends
	backends[0] = interrupted{backends[0], sync.OnceFunc(step)}
	return source
}

func TestPodThatIsAddedAgainAfterTheSnapshotIsNotRemoved(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		pod.Kill()
		dead := open(n).Snapshot(n.Context()).Attachments[0]
		testbed.Equal(n, "life", dead.Liveness.Life, hostport.Dead)

		n.Add(n.Successor("a", pod), web)
		testbed.Equal(n, "outcome", dead.Dir.Ports.Remove(n.Context(), []hostport.Observed{dead.Observed})[0], state.ErrBusy)
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestRulesThatGetARecordAfterTheSnapshotAreNotRemoved(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Sh("rm " + testbed.DataDir + "/records/*")
		orphan := open(n).Snapshot(n.Context()).Attachments[0]

		n.Add(pod, web)
		testbed.Equal(n, "outcome", orphan.Dir.Ports.Remove(n.Context(), []hostport.Observed{orphan.Observed})[0], state.ErrBusy)
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestGCSparesAPodThatIsAddedAfterTheRuntimeMadeItsList(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		earlier := n.Pod("earlier")
		n.Add(earlier, testbed.Map(8081, 80))
		source := beforeKernelRead(n, func() { n.Add(n.Pod("later"), web) })
		n.Must(repair.GC(n.Context(), source, testbed.Network, []hostport.ID{}))
		n.Client.Expect(testbed.TCP(8080), "later:80")
		testbed.Equal(n, "holds the earlier pod", n.Holds(earlier), false)
	})
}

func TestPodWhoseDelHasBegunIsNotRestored(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.ReloadFirewall()
		inv := open(n).Snapshot(n.Context())
		a := inv.Attachments[0]

		// The DEL runs out of time while it waits for the lock, which leaves it pending.
		unlock, _ := a.Dir.Ports.State.TryLock(a.ID.Lock())
		n.Del(pod, web, testbed.Config(`"teardownTimeout": "2s"`))
		unlock()
		testbed.Equal(n, "outcome", a.Dir.Ports.Restore(n.Context(), inv.Restoration(a.Record.Store, inv.Attachments))[0], state.ErrBusy)
		n.Client.Expect(testbed.TCP(8080), testbed.Nobody)
	})
}

func TestPodThatIsDeletedOrChangedAfterTheSnapshotIsNotRestored(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		deleted, changed, same := n.Pod("deleted"), n.Pod("changed"), n.Pod("same")
		n.Add(deleted, web)
		n.Add(changed, testbed.Map(8081, 80))
		n.Add(same, testbed.Map(8083, 80))
		n.ReloadFirewall()
		inv := open(n).Snapshot(n.Context())

		n.Del(deleted, web)
		n.Add(changed, testbed.Map(8082, 80))
		inv.Attachments[0].Dir.Ports.Restore(n.Context(), inv.Restoration(hostport.Store(n.Store), inv.Attachments))
		for port, want := range map[int]string{8080: testbed.Nobody, 8081: testbed.Nobody, 8082: "changed:80", 8083: "same:80"} {
			n.Client.Expect(testbed.TCP(port), want)
		}
	})
}

func TestRestoredPodStaysBehindOneThatIsAddedAfterTheSnapshot(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("older"), web)
		n.ReloadFirewall()
		inv := open(n).Snapshot(n.Context())

		n.Add(n.Pod("newer"), web)
		n.Must(inv.Attachments[0].Dir.Ports.Restore(n.Context(), inv.Restoration(hostport.Store(n.Store), inv.Attachments))[0])
		n.Client.Expect(testbed.TCP(8080), "newer:80")
	})
}

func TestRestoredPodPassesItsOwnLaterNetworkThatIsAddedAfterTheSnapshot(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web)
		n.ReloadFirewall()
		source := open(n)
		inv := source.Snapshot(n.Context())

		n.Add(pod, testbed.Map(8080, 81), testbed.Config(`"name": "later"`))
		n.Must(repair.RunOn(n.Context(), source, inv, repair.Options{}, func(repair.Action) {}))
		n.Client.Expect(testbed.TCP(8080), "a:80")
	})
}

func TestPodsThatComeAndGoDuringASnapshotAreNotCalledMissing(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		going, changing := n.Pod("going"), n.Pod("changing")
		n.Add(going, web)
		n.Add(changing, testbed.Map(8081, 80))
		source := beforeKernelRead(n, func() {
			n.Del(going, web)
			n.Add(changing, testbed.Map(8082, 80))
			n.Add(n.Pod("coming"), testbed.Map(8083, 80))
		})
		var got []string
		for _, row := range source.Snapshot(n.Context()).Rows() {
			got = append(got, fmt.Sprint(row.HostPort, " ", row.State))
		}
		testbed.Equal(n, "rows", strings.Join(got, ", "), "8082 live, 8083 live")
	})
}
