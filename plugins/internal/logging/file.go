package logging

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// sizeLimit is the size at which the log becomes "<path>.1", in place of the one before.
const sizeLimit = 4 << 20

// boundedFile is a log that many processes share. Each line is one append to
// whatever file has the name at that moment, so none is torn, and none is kept
// going to a file that was rotated.
type boundedFile struct {
	host mountns.Namespace
	path string
}

func (f boundedFile) Write(line []byte) (int, error) {
	return len(line), f.host.Do(func() error {
		file, err := f.open()
		if errors.Is(err, fs.ErrNotExist) {
			if err = os.MkdirAll(filepath.Dir(f.path), 0o750); err == nil {
				file, err = f.open()
			}
		}
		if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil || !info.Mode().IsRegular() {
			return err
		}
		if _, err := file.Write(line); err != nil || info.Size() < sizeLimit {
			return err
		}
		return f.rotate(file, info, line)
	})
}

func (f boundedFile) open() (*os.File, error) {
	return os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o640)
}

// rotate renames the file unless another process is doing so, or has. One that
// cannot be renamed, such as a file mounted by itself, starts again at its last line.
func (f boundedFile) rotate(file *os.File, info fs.FileInfo, last []byte) error {
	// A process that is stopped with the lock must not lift the bound.
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil && info.Size() < sizeLimit+sizeLimit/4 {
		return err
	}
	if named, err := os.Lstat(f.path); err != nil || !os.SameFile(named, info) {
		return err
	}
	if os.Rename(f.path, f.path+".1") == nil {
		return nil
	}
	if err := file.Truncate(0); err != nil {
		return err
	}
	_, err := file.Write(last)
	return err
}
