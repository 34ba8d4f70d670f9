// Package state keeps what one call leaves for the next: records, pending
// teardowns and locks. None of it is needed for a call to succeed. The kernel
// is the truth, so what cannot be read or written here is only ever a warning.
package state

import (
	"os"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// RunDir holds the locks, the indexes, and whatever the data folder could not take.
const RunDir = "/run/portmap-shim"

// Access says whether a Dir may create its folders.
type Access uint8

// A ReadOnly dir leaves no trace on a node that has none of its files.
const (
	ReadWrite Access = iota
	ReadOnly
)

// Dir is the state of one data folder.
type Dir struct {
	Log *logrus.Entry
	*shared

	dataDir string
	data    place
	// id names what RunDir holds for this data folder.
	id string
}

// shared is what a Dir has in common with its Others. There is one lock file for
// them all, because closing a second would drop the locks of the first.
type shared struct {
	host   mountns.Namespace
	access Access
	run    place
	// scratch is run again, for other packages.
	scratch *os.Root
	locks   *os.File
	warned  []string
	// opened is nil until Others is called.
	opened []*Dir
}

// Open opens the folders as the host sees them. If the host's RunDir is out of
// reach, this process's own stands in.
func Open(host mountns.Namespace, dataDir string, access Access, log *logrus.Entry) *Dir {
	d := &Dir{Log: log, shared: &shared{host: host, access: access}, dataDir: dataDir, id: idOf(dataDir)}
	if err := host.Do(func() error {
		d.data = openPlace(dataDir, access)
		d.openRun()
		return nil
	}); err != nil {
		d.data.err, d.run.err = err, err
	}
	// A pending teardown that only this container sees is better than none.
	if d.run.err != nil && host != mountns.Here() && access == ReadWrite {
		d.openRun()
	}
	d.register()
	return d
}

func (d *Dir) openRun() {
	if d.run = openPlace(RunDir, d.access); d.run.err == nil {
		d.scratch, d.run.err = os.OpenRoot(RunDir)
	}
}

// Scratch is RunDir, for caches; nil if it could not be opened.
func (d *Dir) Scratch() *os.Root { return d.scratch }

// Close releases the folders and every lock.
func (d *Dir) Close() {
	places := []place{d.data, d.run}
	for _, other := range d.opened {
		places = append(places, other.data)
	}
	for _, p := range places {
		p.folder.Close()
	}
	if d.scratch != nil {
		d.scratch.Close()
	}
	if d.locks != nil {
		d.locks.Close()
	}
}

// warnOnce logs the first of the failures that have the same consequence.
func (d *Dir) warnOnce(consequence string, err error) {
	if !slices.Contains(d.warned, consequence) {
		d.warned = append(d.warned, consequence)
		logging.Failure(d.Log, err).Warn(consequence)
	}
}
