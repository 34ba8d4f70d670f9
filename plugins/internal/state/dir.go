// Package state keeps what one call leaves for the next: records, pending
// teardowns and locks. None of it is needed for a call to succeed. The kernel
// is the truth, so what cannot be read or written here is only ever a warning.
package state

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// DefaultDataDir is the data folder of a network that names none.
	DefaultDataDir = "/var/lib/cni/portmap-shim"
	// RunDir holds the locks, the indexes, and whatever a data folder could not take.
	RunDir = "/run/portmap-shim"
	// registry is the folder in RunDir that has a link to each other data folder in use.
	registry = "datadirs"
)

// Access says whether a Dir may create its folders.
type Access uint8

// A ReadOnly dir leaves no trace on a node that has none of its files.
const (
	ReadWrite Access = iota
	ReadOnly
)

// Dir is the node's state. It shows all data folders as one, because a conflist can change its dataDir while pods run.
type Dir struct {
	Log *logrus.Entry

	host   mountns.Namespace
	access Access
	// folders start with the caller's own.
	folders []dataFolder
	run     place
	// scratch is run again, for other packages.
	scratch *os.Root
	// locks is the lock file's descriptor, once it is needed.
	locks  int
	warned []string

	records   Folder[Record]
	teardowns Queue[Teardown]
}

type dataFolder struct {
	path string
	place
}

// idOf names what RunDir holds for a data folder.
func idOf(dataDir string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(dataDir))) }

// Open opens the folders as the host sees them. If the host's RunDir is out of
// reach, this process's own stands in.
func Open(host mountns.Namespace, dataDir string, access Access, log *logrus.Entry) *Dir {
	d := &Dir{Log: log, host: host, access: access}
	d.records, d.teardowns = d.openRecords(), d.openTeardowns()
	if err := host.Do(d.openRun); err != nil {
		d.run.err = err
		// A pending teardown that only this container sees is better than none.
		if host != mountns.Here() && access == ReadWrite {
			d.run.err = d.openRun()
		}
	}
	d.AddFolder(dataDir)
	d.AddFolder(DefaultDataDir)
	for _, name := range (layer{d.run, registry}).names(0) {
		if other, err := d.scratch.Readlink(path.Join(registry, name)); err == nil {
			d.AddFolder(other)
		}
	}
	return d
}

func (d *Dir) openRun() (err error) {
	if d.run = openPlace(RunDir, d.access); d.run.err != nil {
		return d.run.err
	}
	d.scratch, err = os.OpenRoot(RunDir)
	return err
}

// AddFolder adds a data folder to the view, and makes it known to later calls. Only the first is created.
func (d *Dir) AddFolder(dataDir string) {
	if slices.ContainsFunc(d.folders, func(known dataFolder) bool { return known.path == dataDir }) {
		return
	}
	folder, access := dataFolder{path: dataDir}, d.access
	if d.folders != nil {
		access = ReadOnly
	}
	folder.err = d.host.Do(func() error {
		folder.place = openPlace(dataDir, access)
		return folder.err
	})
	d.folders = append(d.folders, folder)

	links := layer{d.run, registry}
	if d.access == ReadWrite && dataDir != DefaultDataDir && links.err == nil {
		link := func() error { return d.scratch.Symlink(dataDir, path.Join(registry, idOf(dataDir))) }
		_ = links.inFolder(link) // mostly it is there already
	}
}

// Scratch is RunDir, for caches; nil if it could not be opened.
func (d *Dir) Scratch() *os.Root { return d.scratch }

// Close releases the folders. Locks stay until they are unlocked, or the process ends.
func (d *Dir) Close() {
	for _, folder := range d.folders {
		folder.folder.Close()
	}
	d.run.folder.Close()
	if d.scratch != nil {
		d.scratch.Close()
	}
}

// warnOnce logs the first of the failures that have the same consequence.
func (d *Dir) warnOnce(consequence string, err error) {
	if !slices.Contains(d.warned, consequence) {
		d.warned = append(d.warned, consequence)
		logging.Failure(d.Log, err).Warn(consequence)
	}
}
