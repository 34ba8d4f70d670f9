package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Format is the version of every file that this release writes.
const Format = 1

// tombstone stands in the fallback folder for a file that could not be removed.
const tombstone = "removed\n"

// Folder holds one JSON file for each key, in whichever data folder. A new file goes to the Dir's own.
//
// A file that its data folder will not take goes to a fallback folder in /run,
// where it hides any older one of the same name.
type Folder[T any] struct {
	Dir  *Dir
	name string
	// addresses is nil if the folder has no index.
	addresses func(T) []netip.Addr
	// loaded, if set, completes each value that is read.
	loaded func(Key, *T)
	// last is the file that was decoded last. A call reads its own several times, and a large pod's takes long.
	last *File[T]
}

// In returns one of a data folder's folders.
func In[T any](dir *Dir, name string) Folder[T] {
	return Folder[T]{Dir: dir, name: name, last: &File[T]{}}
}

// Preload does the part of saving a file that does not depend on its value. It takes half a
// millisecond, which a plugin can spend beside its other work.
func Preload[T any]() {
	pod.ThisNode()
	_, _ = json.Marshal(File[T]{}) // encoding/json studies a type when it first meets it
}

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

	text []byte
	home dataFolder
}

// Lock is that of the file's key.
func (f *File[T]) Lock() Lock { return LockOf(f.Key) }

// Usable reports whether the file is this release's to act on, and its key is known.
func (f *File[T]) Usable() bool { return f.Key != Key{} && f.Format <= Format }

func (f Folder[T]) layersIn(home dataFolder) (fallback, data layer) {
	return layer{f.Dir.run, path.Join("spill", idOf(home.path), f.name)}, layer{home.place, f.name}
}

func (f Folder[T]) layers() (all []layer) {
	for _, home := range f.Dir.folders {
		fallback, data := f.layersIn(home)
		all = append(all, fallback, data)
	}
	return all
}

// Get returns nil if there is no file for the key.
func (f Folder[T]) Get(key Key) *File[T] { return f.read(fileName(key)) }

// IsCurrent reports whether a file is still as it was read.
func (f Folder[T]) IsCurrent(file *File[T]) bool {
	now, _ := f.load(file.home, path.Base(file.Path))
	return now != nil && bytes.Equal(now.text, file.text)
}

func (f Folder[T]) read(name string) *File[T] {
	for _, home := range f.Dir.folders {
		if file, err := f.load(home, name); file != nil {
			return f.decode(file, err)
		}
	}
	return nil
}

// load returns nil if there is no such file.
func (f Folder[T]) load(home dataFolder, name string) (*File[T], error) {
	fallback, data := f.layersIn(home)
	for _, l := range []layer{fallback, data} {
		if l.err != nil {
			continue
		}
		switch text, err := l.readFile(path.Join(l.dir, name)); {
		case string(text) == tombstone:
			return nil, nil
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR):
			return &File[T]{Path: path.Join(l.folder.Name(), l.dir, name), text: text, home: home}, err
		}
	}
	return nil, nil
}

func (f Folder[T]) decode(file *File[T], err error) *File[T] {
	if err == nil && file.Path == f.last.Path && bytes.Equal(file.text, f.last.text) {
		return new(*f.last)
	}
	if err == nil {
		err = json.Unmarshal(file.text, file)
	}
	name := path.Base(file.Path)
	switch {
	case file.Format > Format:
		file.Err = cause.New(cause.VersionSkew, fmt.Sprintf("%s has format %d, and this release reads up to %d", file.Path, file.Format, Format))
	case err != nil:
		file.Err = cause.Wrap(cause.StaleState, fmt.Errorf("%s is damaged: %w", file.Path, err))
	case file.Format < 1 || fileName(file.Key) != name:
		file.Err = cause.New(cause.StaleState, file.Path+" is damaged: its contents do not fit its name")
	}
	if file.Err != nil {
		file.Key, file.Value = keyIn(name), *new(T)
	}
	if f.loaded != nil {
		f.loaded(file.Key, &file.Value)
	}
	*f.last = *file
	return file
}

// List returns the files whose keys are wanted, in order of name; nil wants all.
// It reads no other file that has its key in its name.
func (f Folder[T]) List(wanted func(Key) bool) []*File[T] {
	if wanted == nil {
		return f.readAll(f.names(0))
	}
	names := slices.DeleteFunc(f.names(0), func(name string) bool {
		key := keyIn(name)
		return key != Key{} && !wanted(key)
	})
	return slices.DeleteFunc(f.readAll(names), func(file *File[T]) bool { return !wanted(file.Key) })
}

func (f Folder[T]) readAll(names []string) (files []*File[T]) {
	for _, name := range names {
		if file := f.read(name); file != nil {
			files = append(files, file)
		}
	}
	return files
}

// Sample returns about count files that no call is working on, at a cost that hardly depends on how many there
// are. A folder always lists the same ones first, so now and then it picks from all.
func (f Folder[T]) Sample(count int) []*File[T] {
	names := f.names(count + 1)
	if len(names) > count && rand.N(count) == 0 {
		names = f.names(0)
		rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		names = names[:min(count, len(names))]
	}
	return f.readAll(slices.DeleteFunc(names, func(name string) bool { return f.Dir.Busy(LockOf(keyIn(name))) }))
}

// Of returns a container's files.
func (f Folder[T]) Of(container string) []*File[T] {
	return f.List(func(key Key) bool { return key.Container == container })
}

// Overlapping returns the files that may be for the key's attachment.
func (f Folder[T]) Overlapping(key Key) []*File[T] { return f.List(key.Overlaps) }

func (f Folder[T]) names(most int) (names []string) {
	for _, l := range f.layers() {
		for _, name := range l.names(most) {
			if strings.HasSuffix(name, fileSuffix) {
				names = append(names, name)
			} else if strings.HasSuffix(name, fileSuffix+draftSuffix) && f.Dir.access == ReadWrite {
				f.dropAbandoned(l, name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// dropAbandoned removes the draft of a writer that was killed.
func (f Folder[T]) dropAbandoned(l layer, draft string) {
	if unlock, ok := f.Dir.TryLock(writeLock(strings.TrimSuffix(draft, draftSuffix))); ok {
		defer unlock()
		_ = l.remove(draft) // it does no harm where it is
	}
}

// Put writes the key's file, whole or not at all. If it cannot, it logs why, and
// removes the earlier file, which is now out of date.
func (f Folder[T]) Put(key Key, value T) error {
	err := f.write(key, value)
	if err != nil {
		f.Delete(key)
	}
	return err
}

// PutOrKeep is Put for a file that is better out of date than absent. A disk that is
// full still takes an empty one, which reads as damaged but has the key in its name.
func (f Folder[T]) PutOrKeep(key Key, value T) {
	if f.write(key, value) == nil || f.Get(key) != nil {
		return
	}
	if fallback, data := f.layersIn(f.Dir.folders[0]); fallback.write(fileName(key), nil) != nil {
		_ = data.write(fileName(key), nil) // the first failure was logged
	}
}

func (f Folder[T]) write(key Key, value T) error {
	file := &File[T]{Format: Format, Key: key, Value: value}
	text, err := json.Marshal(file)
	if err != nil {
		return err
	}
	name := fileName(key)
	return f.change(name, file, func(home dataFolder) error {
		fallback, data := f.layersIn(home)
		err := data.write(name, text)
		if err == nil {
			return fallback.remove(name)
		}
		f.Dir.warnOnce("using "+RunDir+" until the next boot", cause.Wrap(cause.StaleState, fmt.Errorf("cannot write to %s: %w", home.path, err)).
			WithRemedy(`make it writable, or set "dataDir"`))
		return fallback.write(name, text)
	})
}

// Delete removes the key's file. A failure is logged.
func (f Folder[T]) Delete(key Key) {
	for range f.Dir.folders { // earlier releases may have left it in several
		f.delete(fileName(key))
	}
}

// Discard removes a file that was read, even one whose key is unknown, unless a
// call is working on it or has written it anew.
func (f Folder[T]) Discard(file *File[T]) {
	if unlock, ok := f.Dir.TryLock(file.Lock()); ok {
		defer unlock()
		if f.IsCurrent(file) {
			f.delete(path.Base(file.Path))
		}
	}
}

func (f Folder[T]) delete(name string) {
	_ = f.change(name, nil, func(home dataFolder) error { // it logs
		fallback, data := f.layersIn(home)
		if data.remove(name) == nil {
			return fallback.remove(name)
		}
		err := fallback.write(name, []byte(tombstone))
		if err != nil {
			_ = fallback.write(name, nil) // it needs no space, and hides the file too
		}
		return err
	})
}

// change replaces a file by another, or by none, unless it is a newer release's. It logs a failure.
func (f Folder[T]) change(name string, to *File[T], apply func(dataFolder) error) error {
	defer f.Dir.lockForWriting(name)()
	from, home := f.read(name), f.Dir.folders[0]
	if from != nil {
		home = from.home
	}
	switch {
	case from == nil && to == nil:
		_ = apply(home) // a tombstone may have become needless
		return nil
	case from != nil && from.Format > Format:
		f.Dir.warnOnce("leaving a newer release's file alone", from.Err)
		return from.Err
	}
	done := f.updateIndex(name, from, to)
	err := apply(home)
	if done(err == nil); err != nil {
		err = cause.Wrap(cause.StaleState, fmt.Errorf("cannot update %s: %w", path.Join(f.name, name), err)).WithRemedy("make " + RunDir + " writable")
		f.Dir.warnOnce("going on without a state file", err)
	}
	return err
}
