package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Format is the version of every file that this release writes.
const Format = 1

// removed stands in the spill folder for a file that could not be removed.
const removed = "removed\n"

// Folder holds one JSON file for each key.
//
// A file that the data folder will not take goes to the spill folder in /run,
// where it hides any older one of the same name.
type Folder[T any] struct {
	dir  *Dir
	name string
}

// In returns one of a store's folders.
func In[T any](dir *Dir, name string) Folder[T] { return Folder[T]{dir, name} }

// File is what a folder holds for one key.
type File[T any] struct {
	Format int `json:"format"`
	Key
	Value T `json:"value"`

	// Path is for messages.
	Path string `json:"-"`
	// Err is stale-state for a damaged file, and version-skew for one in a newer
	// format. Value is then zero, and Key is what the file's name tells.
	Err error `json:"-"`
}

// Usable reports whether the file is this release's to act on, and its key is known.
func (f *File[T]) Usable() bool { return f.Key != Key{} && f.Format <= Format }

func (f Folder[T]) layers() (spill, data layer) {
	return layer{f.dir.run, path.Join(f.dir.spill, f.name)}, layer{f.dir.data, f.name}
}

// Get returns nil if there is no file for the key.
func (f Folder[T]) Get(key Key) *File[T] { return f.read(key.fileName()) }

func (f Folder[T]) read(name string) *File[T] {
	text, where, err := f.load(name)
	if where == "" {
		return nil
	}
	file := &File[T]{Path: where}
	if err == nil {
		err = json.Unmarshal(text, file)
	}
	return file.checked(name, err)
}

// load returns no path if there is no such file.
func (f Folder[T]) load(name string) (text []byte, where string, err error) {
	spill, data := f.layers()
	for _, l := range []layer{spill, data} {
		if l.err != nil {
			continue
		}
		switch text, err := l.ReadFile(path.Join(l.dir, name)); {
		case string(text) == removed:
			return nil, "", nil
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR):
			return text, path.Join(l.Name(), l.dir, name), err
		}
	}
	return nil, "", nil
}

func (f *File[T]) checked(name string, err error) *File[T] {
	switch {
	case f.Format > Format:
		err = cause.New(cause.VersionSkew, fmt.Sprintf("%s has format %d, and this release reads up to %d", f.Path, f.Format, Format))
	case err != nil:
		err = cause.Wrap(cause.StaleState, fmt.Errorf("%s is damaged: %w", f.Path, err))
	case f.Format < 1 || f.fileName() != name:
		err = cause.New(cause.StaleState, f.Path+" is damaged: its contents do not fit its name")
	default:
		return f
	}
	return &File[T]{Format: f.Format, Key: keyIn(name), Path: f.Path, Err: err}
}

// List returns the files, in order of name, but for those whose key is refused
// by wanted. A key that the name does not spell out is offered as the zero Key.
func (f Folder[T]) List(wanted func(Key) bool) []*File[T] {
	var files []*File[T]
	for _, name := range f.names() {
		if wanted == nil || wanted(keyIn(name)) {
			if file := f.read(name); file != nil {
				files = append(files, file)
			}
		}
	}
	return files
}

// Overlapping returns the files that may be for the key's attachment.
func (f Folder[T]) Overlapping(key Key) []*File[T] {
	files := f.List(func(named Key) bool { return named == Key{} || named.Overlaps(key) })
	return slices.DeleteFunc(files, func(file *File[T]) bool { return !file.Overlaps(key) })
}

func (f Folder[T]) names() (names []string) {
	spill, data := f.layers()
	for _, l := range []layer{spill, data} {
		for _, name := range l.names() {
			if strings.HasSuffix(name, fileSuffix) {
				names = append(names, name)
			} else if strings.HasSuffix(name, fileSuffix+draftSuffix) && f.dir.access == ReadWrite {
				f.dropAbandoned(l, name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// dropAbandoned removes the draft of a writer that was killed.
func (f Folder[T]) dropAbandoned(l layer, draft string) {
	if unlock, ok := f.dir.TryLock(writeLock(strings.TrimSuffix(draft, draftSuffix))); ok {
		defer unlock()
		_ = l.remove(draft) // it does no harm where it is
	}
}

// Put writes the key's file, whole or not at all. A failure is logged.
func (f Folder[T]) Put(key Key, value T) {
	name := key.fileName()
	if f.isNewer(name) {
		return
	}
	defer f.dir.lockForWriting(name)()
	text, err := json.Marshal(File[T]{Format: Format, Key: key, Value: value})
	if err == nil {
		spill, data := f.layers()
		if err = data.write(name, text); err == nil {
			err = spill.remove(name)
		} else {
			f.dir.warnOnce(cause.Wrap(cause.StaleState, fmt.Errorf("%s is unwritable, so state goes to %s until the next boot: %w", f.dir.dataDir, RunDir, err)).
				WithRemedy(`make it writable, or set "dataDir"`))
			err = spill.write(name, text)
		}
	}
	f.report(name, err)
}

// Delete removes the key's file. A failure is logged.
func (f Folder[T]) Delete(key Key) { f.delete(key.fileName()) }

// Discard removes a file that was read, even one whose key is unknown.
func (f Folder[T]) Discard(file *File[T]) { f.delete(path.Base(file.Path)) }

func (f Folder[T]) delete(name string) {
	if f.isNewer(name) {
		return
	}
	defer f.dir.lockForWriting(name)()
	if spill, data := f.layers(); data.remove(name) != nil {
		f.report(name, spill.write(name, []byte(removed)))
	} else {
		f.report(name, spill.remove(name))
	}
}

// isNewer reports, and logs, that a file is a newer release's to keep.
func (f Folder[T]) isNewer(name string) bool {
	if text, _, _ := f.load(name); bytes.HasPrefix(text, fmt.Appendf(nil, `{"format":%d,`, Format)) || text == nil {
		return false
	}
	file := f.read(name)
	if file == nil || file.Format <= Format {
		return false
	}
	f.dir.warnOnce(file.Err)
	return true
}

func (f Folder[T]) report(name string, err error) {
	if err != nil {
		f.dir.warnOnce(cause.Wrap(cause.StaleState, fmt.Errorf("cannot update %s: %w", path.Join(f.name, name), err)).
			WithRemedy("make " + RunDir + " writable"))
	}
}
