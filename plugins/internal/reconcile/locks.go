package reconcile

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// lockContainers tries the locks of the other containers that the plan touches. If there were any, the plan is outdated.
func (s *syncer) lockContainers(due []Task) (mustLookAgain bool) {
	for _, task := range due {
		if task.Of == nil || task.Kind == RaiseFence || s.holds(task.Of) {
			continue
		}
		mustLookAgain = true
		if unlock, ok := s.State.TryLock(state.LockOf(task.Of.ID)); ok {
			s.unlocks[task.Of.ID.Container] = unlock
		}
	}
	if mustLookAgain {
		s.forget()
	}
	return mustLookAgain
}

func (s *syncer) holds(d *Decision) bool {
	return d.ID.Container == s.Own.Container && s.Own.Container != "" || s.unlocks[d.ID.Container] != nil
}

// lockNode takes the node lock if the first step changes what all pods share. The plan is then outdated.
func (s *syncer) lockNode(ctx context.Context) (mustLookAgain bool) {
	step := s.nextStep()
	if step == nil || !s.changesShared(*step) {
		s.releaseNode()
		return false
	}
	if s.unlockNode != nil {
		return false
	}
	ctx, cancel := s.contextFor(ctx, *step)
	defer cancel()
	var err error
	switch s.unlockNode, err = s.State.Lock(ctx, state.NodeLock); {
	case err == nil:
		s.forget()
	case step.Kind == ChangeFences:
		s.unlockNode = func() {} // a fence that may lose a race is better than none
		return false
	default:
		s.refuse(step.Operation, step.Parts, err)
	}
	return true
}

func (s *syncer) changesShared(step Step) bool {
	return step.Kind == ChangeFences || step.Kind == WriteRules && slices.ContainsFunc(step.Parts, func(part Part) bool {
		return s.lacksShared(step.Table, part.Insert[0].DesiredRules)
	})
}

func (s *syncer) releaseNode() {
	if s.unlockNode != nil {
		s.unlockNode()
		s.unlockNode = nil
	}
}

func (s *syncer) unlock() {
	s.releaseNode()
	for _, unlock := range s.unlocks {
		unlock()
	}
}
