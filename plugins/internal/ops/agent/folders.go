package agent

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/fsnotify/fsnotify"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
)

// mostLinks is the kernel's limit on the symbolic links in one path.
const mostLinks = 40

// folderWatch tells of the first change to some folders. It watches every
// folder on the way there, so they may be missing, or be replaced at any level.
// After a change the ways may differ, so it serves once.
type folderWatch struct {
	watcher *fsnotify.Watcher
	// steps has each folder, link and file on the ways. None has a link above it.
	steps map[string]bool
	// contents has the folders in which every entry matters.
	contents map[string]bool
	changed  chan struct{}
}

// watchFolders watches folders, their entries, and what the links among those lead
// to, as a place sees them. Even with an error the watch is usable.
func watchFolders(place mountns.Namespace, folders []string) (*folderWatch, error) {
	w := &folderWatch{steps: map[string]bool{}, contents: map[string]bool{}, changed: make(chan struct{})}
	var err error
	if w.watcher, err = fsnotify.NewWatcher(); err != nil {
		return w, err
	}
	err = place.Do(func() error {
		var failures []error
		for _, folder := range folders {
			failures = append(failures, w.addContents(folder))
		}
		return errors.Join(failures...)
	})
	go w.wait()
	return w, err
}

// addWayTo resolves a path step by step, and watches each folder before it looks
// into it. It returns where the path leads; empty if nowhere.
func (w *folderWatch) addWayTo(path string) (string, error) {
	at, rest := "/", strings.Split(path, "/")
	for links := 0; len(rest) > 0 && links <= mostLinks; {
		if added, err := w.add(at); !added {
			return "", err
		}
		next := filepath.Join(at, rest[0])
		w.steps[next], rest = true, rest[1:]
		target, notLink := os.Readlink(next)
		if notLink != nil {
			at = next
			continue
		}
		if filepath.IsAbs(target) {
			at = "/"
		}
		links, rest = links+1, append(strings.Split(target, "/"), rest...)
	}
	if len(rest) > 0 {
		return "", nil
	}
	return at, nil
}

func (w *folderWatch) addContents(path string) error {
	folder, err := w.addWayTo(path)
	if folder == "" {
		return err
	}
	if added, err := w.add(folder); !added {
		return err
	}
	w.contents[folder] = true
	entries, _ := os.ReadDir(folder) // if it has just gone, the watch says so
	var failures []error
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink {
			_, err := w.addWayTo(filepath.Join(folder, entry.Name()))
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

// add gives no error for a folder that is not there: the one above it is watched.
func (w *folderWatch) add(folder string) (added bool, err error) {
	err = w.watcher.Add(folder)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return false, nil
	}
	return err == nil, err
}

// wait passes over drafts, or an install that fails would wake the agent for the next.
func (w *folderWatch) wait() {
	defer close(w.changed)
	for {
		select {
		case event, open := <-w.watcher.Events:
			if path := filepath.Clean(event.Name); !open || w.steps[path] || w.contents[filepath.Dir(path)] && !install.IsDraft(path) {
				return
			}
		case <-w.watcher.Errors: //nolint:errcheck // any error means that events may be lost
			return
		}
	}
}

func (w *folderWatch) close() {
	if w.watcher != nil {
		w.watcher.Close()
	}
}
