package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// mostCommits is how often an attachment's step is taken before it counts as refused. iptables'
	// messages do not tell a lost race from a real failure, and it may accept a change that it does not make.
	mostCommits = 4
	// mostFenceCommits is for all of a family's fences, which follow each change of the plan.
	mostFenceCommits = 16
	// portsPerPatience gives a large write more time, so that it is not taken for a hung one.
	portsPerPatience = 4096
	// A fence is worth raising after the deadline, and without the node lock.
	leastFenceTime, mostFenceTime = 200 * time.Millisecond, 5 * time.Second
)

// progress is how one kind of step has fared in one table.
type progress struct {
	deadline time.Time
	// batch is how many parts go into one transaction; zero for all.
	batch int
	// commits are by attachment.
	commits map[key]int
	total   int
	lastErr error
}

func (s *syncer) progressOf(step Step) *progress {
	if s.operations[step.Operation] == nil {
		dnats := 0
		for _, part := range step.Parts {
			for _, insertion := range part.Insert {
				dnats += len(insertion.DNATRules)
			}
		}
		patience := s.Patience * time.Duration(1+dnats/portsPerPatience)
		s.operations[step.Operation] = &progress{deadline: time.Now().Add(patience), commits: map[key]int{}}
	}
	return s.operations[step.Operation]
}

// contextFor gives other pods' steps only so much time, and has them wait for no lock that has stayed busy before.
func (s *syncer) contextFor(ctx context.Context, step Step) (context.Context, context.CancelFunc) {
	if step.Kind == ChangeFences {
		deadline, _ := ctx.Deadline()
		return context.WithTimeout(context.WithoutCancel(ctx), min(max(time.Until(deadline), leastFenceTime), mostFenceTime))
	}
	if slices.ContainsFunc(step.Parts, s.isCallers) {
		return ctx, func() {}
	}
	wasLockedOut := func(part Part) bool { return part.Pending != nil && part.Pending.Value.FailedBy(cause.LockTimeout) }
	if !s.scope.All && slices.ContainsFunc(step.Parts, wasLockedOut) {
		ctx = xtables.WithoutWaiting(ctx)
	}
	return context.WithDeadline(ctx, s.progressOf(step).deadline)
}

// isCallers is true of the work that the call is for. An ADD's earlier rules are no part of that.
func (s *syncer) isCallers(part Part) bool {
	return part.ID.Overlaps(s.Own) && (part.Fate == Remove || part.Insert != nil)
}

// apply takes a step, or part of it, and notes what came of that for the next snapshot.
func (s *syncer) apply(ctx context.Context, step Step) {
	ctx, cancel := s.contextFor(ctx, step)
	defer cancel()
	progress, all := s.progressOf(step), step.Parts
	if progress.batch > 0 {
		step.Parts = all[:min(len(all), progress.batch)]
	}
	if s.refuseSpent(step, progress) {
		return
	}

	err := s.commit(ctx, step)
	// Every store is read again, so that of two calls that write to different ones, at least one sees the other.
	maps.DeleteFunc(s.tables, func(table Table, _ *tableView) bool { return table.Family == step.Family })
	switch {
	case errors.Is(err, netfilter.ErrChanged) && ctx.Err() == nil:
		time.Sleep(rand.N(10 * time.Millisecond))
	case err != nil && !cause.Is(err, cause.Unknown, cause.InvalidConfig, cause.TableIncompatible, cause.KernelUnsupported):
		s.refuse(step.Operation, all, err)
	case len(step.Parts) > 1 && cause.Is(err, cause.Unknown, cause.InvalidConfig):
		progress.batch = (len(step.Parts) + 1) / 2 // one pod's odd rule must not keep the others' from their turn
	default:
		if progress.lastErr = err; err == nil {
			progress.batch *= 2
		}
		progress.total++
		for _, part := range step.Parts {
			progress.commits[part.key()]++
		}
	}
}

// refuseSpent refuses what has had its commits, and reports whether there was any.
func (s *syncer) refuseSpent(step Step, progress *progress) (refused bool) {
	if step.Kind == ChangeFences && progress.total >= mostFenceCommits {
		s.refuse(step.Operation, nil, cmp.Or(progress.lastErr, notApplied(step.Store, "the fences are not as they should be")))
		return true
	}
	for _, part := range step.Parts {
		if progress.commits[part.key()] >= mostCommits {
			evidence := cmp.Or(part.Why, fmt.Sprintf("its %s rules are still there", step.Family))
			s.refuse(step.Operation, []Part{part}, cmp.Or(progress.lastErr, notApplied(step.Store, evidence)))
			refused = true
		}
	}
	return refused
}

func notApplied(store hostport.Store, evidence string) error {
	err := fmt.Errorf("the change was accepted by %s, but %s", store, evidence)
	if store == hostport.Nftables {
		return cause.Wrap(cause.StaleState, err).WithRemedy("find the program that keeps undoing it")
	}
	return cause.Wrap(cause.BinaryBroken, err).
		WithRemedy("check that iptables-restore is the real program, and that no security policy keeps it from reading its input")
}

func (s *syncer) refuse(op Operation, parts []Part, err error) {
	if op.Kind == ChangeFences {
		s.fenceErrs[op.Family] = err
	}
	for _, part := range parts {
		part.Refused[op] = err
	}
}

func (s *syncer) commit(ctx context.Context, step Step) error {
	if err := ctx.Err(); err != nil {
		return cause.Wrap(cause.CommandTimeout, fmt.Errorf("no time was left for %s: %w", step.Store, err))
	}
	transaction, err := s.prepare(ctx, step)
	if err != nil {
		return err
	}
	if s.Log.Logger.IsLevelEnabled(logrus.DebugLevel) {
		s.Log.WithFields(logrus.Fields{"store": step.Store, "transaction": logging.Clip(transaction.String())}).Debug("committing")
	}
	s.Tried = true
	if err := transaction.Commit(ctx); err != nil {
		return err
	}
	for _, part := range step.Parts {
		if step.Kind == WriteRules {
			s.Wrote, part.Written[step.Table] = true, true
		}
	}
	return nil
}

func (s *syncer) prepare(ctx context.Context, step Step) (hostport.Transaction, error) {
	if step.Kind == ChangeFences {
		return s.Fencer.PrepareFences(ctx, step.Family, step.Raise, step.Lift)
	}
	var change hostport.Change
	for _, part := range step.Parts {
		for _, insertion := range part.Insert {
			insertion.Unrecorded = part.Adding && s.isUnrecorded
			change.Insert = append(change.Insert, insertion)
		}
		change.Remove = append(change.Remove, part.Remove...)
	}
	return s.tables[step.Table].Prepare(change)
}
