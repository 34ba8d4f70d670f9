package hostport

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// ErrNotSaved is in the error of a teardown that failed and has no file either.
var ErrNotSaved = errors.New("it could not be saved as pending")

// Pending is a teardown that was asked for and has not succeeded yet.
type Pending[T any] struct {
	Teardown T `json:"teardown"`
	// Since is the time of the first DEL, and Asked that of the last.
	Since    time.Time `json:"since"`
	Asked    time.Time `json:"asked"`
	Attempts int       `json:"attempts"`
	// Cause is nil if no attempt has come to an end.
	Cause *cause.Error `json:"cause,omitempty"`
	// Retried is the time of the last attempt by anything but its own DEL.
	Retried time.Time `json:"retried,omitzero"`
	// Overran is the time that such attempts were given in vain, at most.
	Overran time.Duration `json:"overran,omitempty"`
	// Node is where the first DEL ran. Files of the first release do not have it.
	Node NodeIdentity `json:"node,omitzero"`
}

// PendingFile is the file of a pending teardown.
type PendingFile[T any] = state.File[Pending[T]]

func (p Pending[T]) failedBy(kind cause.Kind) bool { return p.Cause != nil && p.Cause.Kind == kind }

// Queue retries teardowns until they succeed, however often they fail or are killed.
type Queue[T any] struct {
	state.Folder[Pending[T]]
	// Do tears down, with the key's lock held. What it changes in the teardown is
	// kept for the next attempt. After damage to the file, the teardown is zero.
	Do func(ctx context.Context, id ID, teardown *T) error
	// After, if set, follows each attempt once its file is up to date.
	After func(ctx context.Context, teardown T, err error)
}

// attempt is one try at a pending teardown.
type attempt[T any] struct {
	id ID
	Pending[T]
	err error
}

// Run saves a teardown as pending, tries it, and removes its file if it succeeds.
func (q Queue[T]) Run(ctx context.Context, id ID, teardown T) error {
	a := &attempt[T]{id: id, Pending: q.Enqueue(id, teardown)}
	unlock, err := q.Dir.Lock(ctx, id.Lock())
	if a.err = err; err == nil {
		defer unlock()
		a.err = q.Do(ctx, id, &a.Teardown)
	}
	if a.isElsewhere(isNode) {
		return cmp.Or(a.err, errPendingElsewhere())
	}
	q.conclude(a)
	if q.After != nil {
		q.After(ctx, a.Teardown, a.err)
	}
	if a.err == nil {
		return nil
	}
	if file := q.Get(id); file == nil || !file.Usable() {
		return errors.Join(a.err, cause.Wrap(cause.StaleState, ErrNotSaved).WithRemedy("fix the cause, then run `portmap-shim repair`"))
	}
	return a.err
}

func errPendingElsewhere() error {
	return cause.New(cause.StaleState, "the teardown is pending in another network namespace than this one").
		WithRemedy("run `portmap-shim repair` in the node's; if that one is gone, add --remove and the container's ID")
}

// isNode reports whether this network namespace has an interface other than loopback that is up.
func isNode() bool {
	links, _ := net.Interfaces()
	return slices.ContainsFunc(links, func(link net.Interface) bool { return link.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp })
}

// isElsewhere reports whether this process would see no rules only because it is not on the node.
func (p Pending[T]) isElsewhere(isNode func() bool) bool {
	return p.Node.IsElsewhere() || (p.Node.NodeNetns == 0 || p.Node.IsEarlierBoot()) && !isNode()
}

// Enqueue leaves a teardown for later.
func (q Queue[T]) Enqueue(id ID, teardown T) Pending[T] {
	now := time.Now().UTC()
	pending := Pending[T]{Teardown: teardown, Since: now, Asked: now, Node: ThisNode()}
	if earlier := q.Get(id); earlier != nil && earlier.Err == nil {
		pending, pending.Asked = earlier.Value, now // a runtime's second DEL says less than its first
	}
	q.PutOrKeep(id, pending)
	return pending
}

func (q Queue[T]) conclude(a *attempt[T]) {
	if a.err == nil {
		q.Delete(a.id)
		return
	}
	for _, failure := range logging.Causes(a.err) {
		failure.Remedy = strings.Replace(failure.Remedy, `"timeout"`, `"teardownTimeout"`, 1) // the key that a teardown goes by
	}
	a.Attempts++
	a.Cause = cause.Of(a.err)
	q.PutOrKeep(a.id, a.Pending)
}

// Cancel drops teardowns that were read earlier, unless a DEL has asked again since.
func (q Queue[T]) Cancel(files []*PendingFile[T]) {
	for _, file := range files {
		if now := q.Get(file.Key); now != nil && now.Value.Asked.Equal(file.Value.Asked) {
			q.Delete(file.Key)
		}
	}
}

// Waiting returns the teardowns that no process is working on, oldest first.
func (q Queue[T]) Waiting() []*PendingFile[T] {
	files := q.List(func(id ID) bool { return id == ID{} || !q.Dir.Busy(id.Lock()) })
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int { return a.Value.Since.Compare(b.Value.Since) })
	return files
}

// Finish tries a pending teardown again. It returns state.ErrBusy if another
// process is working on it, or has finished or cancelled it since the file was read.
func (q Queue[T]) Finish(ctx context.Context, file *PendingFile[T]) error {
	var tried *attempt[T]
	err := q.finishTogether([]*PendingFile[T]{file}, func(attempts []*attempt[T]) {
		began := time.Now()
		tried = attempts[0]
		if tried.err = q.Do(ctx, tried.id, &tried.Teardown); cause.Is(tried.err, cause.CommandTimeout) {
			tried.Overran = max(tried.Overran, time.Since(began))
		} else if !cause.Is(tried.err, cause.LockTimeout) {
			tried.Overran = 0
		}
	})[0]
	if tried != nil && q.After != nil {
		q.After(ctx, tried.Teardown, err)
	}
	return err
}

// finishTogether gives try the teardowns that it could lock, if there are any, and returns an outcome for each file.
func (q Queue[T]) finishTogether(files []*PendingFile[T], try func([]*attempt[T])) []error {
	errs, isNode := make([]error, len(files)), sync.OnceValue(isNode)
	var attempts []*attempt[T]
	var positions []int
	for i, file := range files {
		if errs[i] = file.Err; !file.Usable() {
			continue
		}
		errs[i] = state.ErrBusy
		unlock, ok := q.Dir.TryLock(file.Lock())
		if !ok {
			continue
		}
		defer unlock()
		switch file = q.Get(file.Key); {
		case file == nil || !file.Usable():
		case file.Value.isElsewhere(isNode):
			errs[i] = errPendingElsewhere()
		default:
			attempts, positions = append(attempts, &attempt[T]{id: file.Key, Pending: file.Value}), append(positions, i)
		}
	}
	if attempts != nil {
		try(attempts)
	}
	for i, a := range attempts {
		if a.Retried = time.Now().UTC(); a.Since.IsZero() {
			a.Since = a.Retried
		}
		q.conclude(a)
		log := q.Dir.Log.WithFields(a.id.Fields()).WithField("pendingSince", a.Since)
		delete(log.Data, logging.PodField) // it is the caller's pod
		if errs[positions[i]] = a.err; a.err == nil {
			log.Info("finished a pending teardown")
		} else {
			logging.Failure(log, a.err).Info("a teardown is still pending")
		}
	}
	return errs
}
