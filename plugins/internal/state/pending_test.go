package state

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// teardowns is a queue whose teardowns end as the story says.
type teardowns struct {
	Queue[string]
	failure error
	tried   []string
}

func openQueue(n *testbed.Node, failure error) *teardowns {
	dir := Open(mountns.Here(), testbed.DataDir, ReadWrite, logging.New(io.Discard))
	n.Cleanup(dir.Close)
	q := &teardowns{failure: failure}
	q.Folder = In[Pending[string]](dir, "pending")
	q.Do = func(_ context.Context, key Key, _ *string) error {
		testbed.Equal(n, "saved before the attempt", q.Get(key) != nil, true)
		q.tried = append(q.tried, key.Container)
		return q.failure
	}
	return q
}

// leave makes each container's DEL fail.
func (q *teardowns) leave(n *testbed.Node, containers ...string) {
	for _, container := range containers {
		testbed.Equal(n, "the DEL's error", q.Run(n.Context(), Key{Network: "pods", Container: container, Interface: "eth0"}, container), q.failure)
	}
}

// catchUp returns the containers that were tried.
func (q *teardowns) catchUp(n *testbed.Node, budget time.Duration) string {
	q.tried = nil
	q.CatchUp(n.Context(), budget)
	return strings.Join(q.tried, " ")
}

func TestAPendingTeardownKeepsTheFirstRequestAndTheLastCauseUntilItSucceeds(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, cause.New(cause.BinaryBroken, "first"))
		q.leave(n, "web")
		since := q.Get(web).Value.Since
		q.failure = cause.New(cause.LockTimeout, "second")
		n.Contains(fmt.Sprint(q.Run(n.Context(), web, "says less")), `raise "teardownTimeout"`)

		pending := q.Get(web).Value
		testbed.Equal(n, "the file", fmt.Sprintln(pending.Teardown, pending.Attempts, pending.Cause.Summary, pending.Since.Equal(since)), "web 2 second true\n")

		q.failure = nil
		n.Must(q.Run(n.Context(), web, ""))
		testbed.Equal(n, "files", len(q.Waiting()), 0)
	})
}

func TestFailingTeardownsTakeTurns(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, cause.New(cause.BinaryBroken, "broken"))
		q.leave(n, "e", "d", "c", "b", "a")

		testbed.Equal(n, "first call", q.catchUp(n, time.Minute), "e d c")
		testbed.Equal(n, "second call", q.catchUp(n, time.Minute), "b a e")
		q.failure = nil
		testbed.Equal(n, "once fixed", q.catchUp(n, time.Minute), "d c b a e")
	})
}

func TestTeardownsThatTimeOutBackOffTogether(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		synctest.Test(n.T, func(t *testing.T) {
			q := openQueue(n, cause.New(cause.CommandTimeout, "hung"))
			q.leave(n, "web", "db")
			q.Do = func(ctx context.Context, _ Key, _ *string) error { <-ctx.Done(); return q.failure }
			var costs []time.Duration
			for _, pause := range []time.Duration{0, 1, backoff, 1} {
				time.Sleep(pause)
				began := time.Now()
				q.CatchUp(t.Context(), time.Second)
				costs = append(costs, time.Since(began))
			}
			testbed.Equal(n, "what each call spent", fmt.Sprint(costs), "[1s 0s 1s 0s]")
		})
	})
}

func TestATeardownThatWasCancelledIsNotActedOn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, nil)
		q.Enqueue(web, "")
		files := q.Waiting()

		q.Cancel(files)
		testbed.Equal(n, "once cancelled", q.Finish(n.Context(), files[0]), ErrBusy)
		testbed.Equal(n, "tries", len(q.tried), 0)
	})
}

func TestCancelSparesATeardownThatADelHasRenewed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, nil)
		q.Enqueue(web, "")
		files := q.Overlapping(web)
		q.Enqueue(web, "")
		q.Cancel(files)
		testbed.Equal(n, "files", len(q.Waiting()), 1)
	})
}
