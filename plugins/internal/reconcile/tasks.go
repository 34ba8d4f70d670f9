package reconcile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// TaskKind is what a task does.
type TaskKind uint8

// The kinds of task.
const (
	// Restore writes a running pod's rules, and RemoveEarlier removes those that it has in the wrong table.
	Restore TaskKind = iota
	RemoveEarlier
	// TearDown removes an attachment's rules and files.
	TearDown
	RaiseFence
	LiftFence
)

// Task is the steps for one attachment or one fence, as people are told of them.
type Task struct {
	Kind TaskKind
	// Of is the attachment as it was before. It is nil for a fence that no stale rule calls for.
	Of      *Decision
	Address netip.Addr
	// Why is the reason for a Restore, and Store is where a RemoveEarlier finds rules.
	Why   string
	Store hostport.Store
	Err   error
}

// IsRemoval reports whether the task removes rules, which can hang.
func (t Task) IsRemoval() bool { return t.Kind == TearDown || t.Kind == RemoveEarlier }

type taskKey struct {
	kind    TaskKind
	of      key
	address netip.Addr
}

func (t Task) key() taskKey {
	if t.Address.IsValid() {
		return taskKey{kind: t.Kind, address: t.Address}
	}
	return taskKey{kind: t.Kind, of: t.Of.key()}
}

// ToDo returns what the plan would do.
func (p *Plan) ToDo() (tasks []Task) {
	for _, step := range p.Steps {
		for _, part := range step.Parts {
			if step.Kind == WriteRules {
				tasks = append(tasks, Task{Kind: Restore, Of: part.Decision, Why: part.Why})
			} else if part.Fate == Ensure {
				tasks = append(tasks, Task{Kind: RemoveEarlier, Of: part.Decision, Store: step.Store})
			}
		}
		for _, fence := range step.Raise {
			tasks = append(tasks, Task{Kind: RaiseFence, Of: p.stoppedBy(fence), Address: fence.Address})
		}
		for _, address := range step.Lift {
			tasks = append(tasks, Task{Kind: LiftFence, Address: address})
		}
	}
	for _, d := range p.with(Remove) {
		if !d.Busy {
			tasks = append(tasks, Task{Kind: TearDown, Of: d})
		}
	}
	return inOrder(tasks)
}

func (p *Plan) stoppedBy(fence hostport.Fence) *Decision {
	for _, d := range p.Decisions {
		if fence.Stale != nil && slices.ContainsFunc(d.Installed, func(rules Installed) bool { return rules.Owner == fence.Stale[0].Owner }) {
			return d
		}
	}
	return nil
}

// inOrder keeps the first of the tasks that are alike, and puts those of a kind oldest first.
func inOrder(tasks []Task) []Task {
	seen := map[taskKey]bool{}
	tasks = slices.DeleteFunc(tasks, func(task Task) bool {
		defer func() { seen[task.key()] = true }()
		return seen[task.key()]
	})
	slices.SortStableFunc(tasks, func(a, b Task) int {
		if a.Kind != b.Kind || a.Of == nil || b.Of == nil {
			return cmp.Compare(a.Kind, b.Kind)
		}
		return cmp.Compare(a.Of.Pod.Since, b.Of.Pod.Since)
	})
	return tasks
}

func (s *syncer) noteTasks(due []Task) {
	s.Tasks = inOrder(append(s.Tasks, due...))
	for _, a := range s.Attachments {
		s.before[a.key()] = cmp.Or(s.before[a.key()], a)
	}
}

// concludeTasks goes by the last plan. It drops the teardown of an attachment that has another fate by now.
func (s *syncer) concludeTasks() {
	last := map[key]*Decision{}
	for _, d := range s.Decisions {
		last[d.key()] = d
	}
	var concluded []Task
	for _, task := range s.Tasks {
		switch {
		case task.Address.IsValid():
			task.Err = s.FenceErrs[xtables.FamilyOf(task.Address)]
		case task.Kind == Restore:
			task.Err = cmp.Or(last[task.Of.key()], task.Of).WriteErr
		case task.Kind == TearDown && cmp.Or(last[task.Of.key()], task.Of).Fate != Remove:
			continue
		default:
			task.Err = cmp.Or(task.Of.checkHere(), s.RemoveErr(task.Of))
		}
		concluded = append(concluded, task)
	}
	s.Tasks = concluded
}
