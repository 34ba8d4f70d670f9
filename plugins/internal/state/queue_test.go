package state

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// teardowns is a queue whose teardowns end as the story says.
type teardowns struct {
	Queue[string]
	failure error
	tried   []string
}

func openQueue(n *testbed.Node, failure error) *teardowns {
	dir, _ := open(n, ReadWrite)
	q := &teardowns{failure: failure}
	q.Folder = In[Pending[string]](dir, "pending")
	q.Do = func(_ context.Context, key Key, _ *string) error {
		testbed.Equal(n, "marked before the attempt", q.Get(key) != nil, true)
		q.tried = append(q.tried, key.Container)
		return q.failure
	}
	return q
}

// leave makes each container's DEL fail.
func (q *teardowns) leave(n *testbed.Node, containers ...string) {
	for _, container := range containers {
		testbed.Equal(n, "the DEL's error", q.Run(n.Context(), Key{"pods", container, "eth0", ""}, container), q.failure)
	}
}

// catchUp returns the containers that were tried. Any that has no urgency is routine.
func (q *teardowns) catchUp(n *testbed.Node, urgencies map[string]Urgency) string {
	q.tried = nil
	q.CatchUp(n.Context(), func(key Key, _ string) Urgency {
		if urgency, given := urgencies[key.Container]; given {
			return urgency
		}
		return Routine
	})
	return strings.Join(q.tried, " ")
}

func TestAMarkKeepsTheFirstRequestAndTheLastCauseUntilItSucceeds(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, cause.New(cause.BinaryBroken, "first"))
		q.leave(n, "web")
		since := q.Get(web).Value.Since
		q.failure = cause.New(cause.LockTimeout, "second")
		n.Contains(fmt.Sprint(q.Run(n.Context(), web, "says less")), `raise "teardownTimeout"`)

		mark := q.Get(web).Value
		testbed.Equal(n, "mark", fmt.Sprintln(mark.Teardown, mark.Attempts, mark.Cause.Summary, mark.Since.Equal(since)), "web 2 second true\n")

		q.failure = nil
		n.Must(q.Run(n.Context(), web, ""))
		testbed.Equal(n, "marks", len(q.Waiting()), 0)
	})
}

func TestFailingTeardownsTakeTurnsBehindTheUrgent(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, cause.New(cause.BinaryBroken, "broken"))
		q.leave(n, "e", "d", "c", "b", "a")

		testbed.Equal(n, "first call", q.catchUp(n, nil), "e d c")
		testbed.Equal(n, "second call", q.catchUp(n, map[string]Urgency{"c": Urgent, "b": Skip}), "c a e d")
		q.failure = nil
		testbed.Equal(n, "once mended", q.catchUp(n, nil), "b c a e d")
	})
}

func TestTeardownsThatHangRestTogetherUnlessUrgent(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, cause.New(cause.CommandTimeout, "hung"))
		q.leave(n, "web", "db")

		testbed.Equal(n, "first call", q.catchUp(n, map[string]Urgency{"db": Skip}), "web")
		testbed.Equal(n, "second call", q.catchUp(n, nil), "")
		testbed.Equal(n, "an urgent call", q.catchUp(n, map[string]Urgency{"web": Urgent, "db": Skip}), "web")

		rested := q.Get(web).Value
		rested.Retried = rested.Retried.Add(-restAfterTimeout)
		q.Put(web, rested)
		testbed.Equal(n, "after the rest", q.catchUp(n, nil), "db web")
	})
}

func TestAMarkThatIsBusyOrWasCancelledIsNotActedOn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, nil)
		q.Mark(web, "")
		marks := q.Waiting()

		release := hold(n, web.Lock())
		testbed.Equal(n, "waiting", len(q.Waiting()), 0)
		testbed.Equal(n, "while busy", q.Finish(n.Context(), marks[0]), ErrBusy)
		release()

		q.Cancel(marks)
		testbed.Equal(n, "once cancelled", q.Finish(n.Context(), marks[0]), ErrBusy)
		testbed.Equal(n, "tries", len(q.tried), 0)
	})
}

func TestCancelSparesAMarkThatADelHasRenewed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		q := openQueue(n, nil)
		q.Mark(web, "")
		marks := q.Overlapping(web)
		q.Mark(web, "")
		q.Cancel(marks)
		testbed.Equal(n, "marks", len(q.Waiting()), 1)
	})
}
