package logging

import (
	"io"
	"slices"
	"sync"
	"time"
)

// The time that a log waits for each destination, over all its lines. Together they stay under a second.
const (
	FileWait       = 500 * time.Millisecond
	stderrWait     = 250 * time.Millisecond
	operationsWait = 200 * time.Millisecond
)

// Within reports whether work ends in time. If not it is left running, since nothing interrupts a call to a dead disk.
func Within(limit time.Duration, work func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

// Stderr wraps a stream that nobody may be reading. Its writes never fail, and wait no longer than the log's.
func Stderr(stream io.Writer) io.Writer { return &limitedWait{out: stream, left: stderrWait} }

// limitedWait is a writer that drops all text once its time is spent.
type limitedWait struct {
	out io.Writer

	mutex sync.Mutex
	left  time.Duration
}

func (w *limitedWait) Write(text []byte) (int, error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.left > 0 {
		began, kept := time.Now(), slices.Clone(text)
		Within(w.left, func() { _, _ = w.out.Write(kept) })
		w.left -= time.Since(began)
	}
	return len(text), nil
}
