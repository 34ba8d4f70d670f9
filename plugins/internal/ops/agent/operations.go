package agent

import (
	"bytes"
	"encoding/json"
	"io"
	"math"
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
	current, previous *followedFile
}

type followedFile struct {
	*os.File
	offset int64
}

// read returns the operations that have ended since the last read.
func (r *operationsReader) read() ([]logging.Operation, error) {
	if r.current == nil {
		if err := r.open(); err != nil {
			return nil, err
		}
	}
	var operations []logging.Operation
	if r.previous != nil {
		operations = r.previous.newLines()
	}
	info, err := r.current.Stat()
	if err != nil {
		return operations, err
	}
	if info.Size() > r.current.offset {
		operations = append(operations, r.current.newLines()...)
	}
	removed := info.Sys().(*syscall.Stat_t).Nlink == 0
	if !removed {
		if info.Size() < logging.OperationsLimit/4 {
			return operations, nil
		}
		if err := r.host.Do(func() error { return os.Remove(logging.OperationsFile) }); err != nil {
			return operations, err
		}
	}
	if r.previous != nil {
		r.previous.Close()
	}
	r.previous, r.current = r.current, nil
	return operations, r.open()
}

func (r *operationsReader) open() error {
	return r.host.Do(func() error {
		if err := os.MkdirAll(filepath.Dir(logging.OperationsFile), 0o700); err != nil {
			return err
		}
		file, err := os.OpenFile(logging.OperationsFile, os.O_RDONLY|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
		if err != nil {
			return err
		}
		r.current = &followedFile{File: file}
		if r.previous == nil { // the lines so far were an earlier agent's to count
			r.current.offset, err = file.Seek(0, io.SeekEnd)
		}
		return err
	})
}

// newLines leaves a line that is not whole yet for the next time, and skips one that is damaged.
func (f *followedFile) newLines() (operations []logging.Operation) {
	text, _ := io.ReadAll(io.NewSectionReader(f, f.offset, math.MaxInt32)) // what was not read stays for the next time
	text = text[:bytes.LastIndexByte(text, '\n')+1]
	f.offset += int64(len(text))
	for line := range bytes.Lines(text) {
		var operation logging.Operation
		if json.Unmarshal(line, &operation) == nil {
			operations = append(operations, operation)
		}
	}
	return operations
}
