package state

import (
	"errors"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// draftSuffix ends the name of a file that is being written.
const draftSuffix = ".new"

// layer is a folder's directory in one place.
type layer struct {
	place
	dir string
}

// names returns at most that many; zero means all.
func (l layer) names(most int) []string {
	if l.err != nil {
		return nil
	}
	dir, err := l.open(l.dir, unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(most) // what was read is all there is to work with
	return names
}

// write does not sync, which would cost more than the rest of a call. What a crash
// loses describes rules that it lost too, and at worst an address that a wrapped
// plugin had still to release.
func (l layer) write(name string, text []byte) error {
	if l.err != nil {
		return l.err
	}
	name = path.Join(l.dir, name)
	err := l.inFolder(func() error { return l.writeFile(name+draftSuffix, text) })
	if err == nil {
		err = l.rename(name+draftSuffix, name)
	}
	if err != nil {
		_ = l.unlink(name + draftSuffix) // a full disk leaves it empty
	}
	return err
}

// inFolder makes the folder if creating a file in it fails for want of it.
func (l layer) inFolder(create func() error) error {
	err := create()
	if errors.Is(err, fs.ErrNotExist) {
		if err = l.mkdirAll(l.dir); err == nil {
			err = create()
		}
	}
	return err
}

func (l layer) remove(name string) error {
	if l.err != nil {
		return nil // nothing in it can be read either
	}
	name = path.Join(l.dir, name)
	err := l.unlink(name)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	// A read-only file system says so before it looks for the file.
	if _, statErr := l.stat(name); os.IsNotExist(statErr) || errors.Is(statErr, unix.ENOTDIR) {
		return nil
	}
	return err
}
