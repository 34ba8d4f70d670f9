package state

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// place is an open folder, or the reason why it is not. It stays usable outside the
// mount namespace that it was opened in. Each method is one system call on the
// whole path: os.Root opens every folder on the way, which was a tenth of a DEL.
type place struct {
	folder *os.File
	err    error
}

func openPlace(dir string, access Access) place {
	folder, err := os.OpenFile(dir, unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) && access == ReadWrite {
		if err = os.MkdirAll(dir, 0o700); err == nil {
			folder, err = os.OpenFile(dir, unix.O_DIRECTORY, 0)
		}
	}
	return place{folder, err}
}

func (p place) fd() int { return int(p.folder.Fd()) }

func (p place) failure(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path.Join(p.folder.Name(), name), Err: err}
}

func (p place) open(name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(p.fd(), name, flags|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, p.failure("open", name, err)
	}
	return os.NewFile(uintptr(fd), path.Join(p.folder.Name(), name)), nil
}

func (p place) readFile(name string) ([]byte, error) {
	file, err := p.open(name, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

func (p place) writeFile(name string, text []byte) error {
	file, err := p.open(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	if len(text) > 0 {
		_, err = file.Write(text)
	}
	return cmp.Or(err, file.Close())
}

func (p place) rename(from, to string) error {
	return p.failure("rename", to, unix.Renameat(p.fd(), from, p.fd(), to))
}

// unlink removes a file, or an empty folder.
func (p place) unlink(name string) error {
	err := unix.Unlinkat(p.fd(), name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = unix.Unlinkat(p.fd(), name, unix.AT_REMOVEDIR)
	}
	return p.failure("remove", name, err)
}

func (p place) mkdirAll(name string) error {
	err := unix.Mkdirat(p.fd(), name, 0o700)
	if errors.Is(err, unix.ENOENT) && path.Dir(name) != "." && p.mkdirAll(path.Dir(name)) == nil {
		err = unix.Mkdirat(p.fd(), name, 0o700)
	}
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return p.failure("mkdir", name, err)
}

func (p place) stat(name string) (stat unix.Stat_t, err error) {
	err = unix.Fstatat(p.fd(), name, &stat, unix.AT_SYMLINK_NOFOLLOW)
	return stat, p.failure("stat", name, err)
}

func (p place) setModTime(name string, to unix.Timespec) error {
	return p.failure("touch", name, unix.UtimesNanoAt(p.fd(), name, []unix.Timespec{to, to}, unix.AT_SYMLINK_NOFOLLOW))
}
