package agent

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// operationsReader follows logging.OperationsFile, from the time of its first
// read. Any number of agents can, and whichever sees the file grow large removes it.
// Its last files stay open until the agent exits.
type operationsReader struct {
	host mountns.Namespace
	// previous was removed, but a call that opened it before that may still append.
	current, previous *os.File
}

// read calls count for each operation that has ended since the last read.
func (r *operationsReader) read(count func(logging.Operation)) error {
	if r.current == nil {
		return r.host.Do(r.open)
	}
	info, err := r.current.Stat()
	if err != nil {
		return err
	}
	readLines(r.previous, count)
	readLines(r.current, count)
	isRemoved := info.Sys().(*syscall.Stat_t).Nlink == 0
	if !isRemoved && info.Size() < logging.OperationsLimit/4 {
		return nil
	}
	return r.host.Do(func() error {
		if !isRemoved {
			if err := os.Remove(logging.OperationsFile); err != nil {
				return err
			}
		}
		r.previous.Close()
		r.previous = r.current
		return r.open()
	})
}

func (r *operationsReader) open() (err error) {
	_ = os.MkdirAll(filepath.Dir(logging.OperationsFile), 0o700) // the next step tells of a failure
	r.current, err = os.OpenFile(logging.OperationsFile, os.O_RDONLY|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	if err == nil && r.previous == nil { // the lines so far were an earlier agent's to count
		_, err = r.current.Seek(0, io.SeekEnd)
	}
	return err
}

// readLines leaves a line that is not whole yet for the next time, and skips one that is damaged. A nil file has none.
func readLines(file *os.File, count func(logging.Operation)) {
	text, _ := io.ReadAll(file) // what was not read stays for the next time
	for line := range bytes.Lines(text) {
		var operation logging.Operation
		if !bytes.HasSuffix(line, []byte("\n")) {
			_, _ = file.Seek(-int64(len(line)), io.SeekCurrent)
		} else if json.Unmarshal(line, &operation) == nil {
			count(operation)
		}
	}
}
