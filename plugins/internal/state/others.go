package state

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"slices"
)

// DefaultDataDir is the data folder of a network that names none.
const DefaultDataDir = "/var/lib/cni/portmap-shim"

// registry is the folder in RunDir that has a link to each other data folder in use.
// A conflist can change its dataDir while pods run.
const registry = "datadirs"

func idOf(dataDir string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(dataDir))) }

func (d *Dir) register() {
	if links := (layer{d.run, registry}); d.access == ReadWrite && d.dataDir != DefaultDataDir && links.err == nil {
		_ = links.inFolder(func() error { return d.scratch.Symlink(d.dataDir, path.Join(registry, d.id)) }) // mostly it is there already
	}
}

func (d *Dir) registered() []string {
	paths, links := []string{DefaultDataDir}, layer{d.run, registry}
	for _, name := range links.names(0) {
		if dataDir, err := d.scratch.Readlink(path.Join(registry, name)); err == nil {
			paths = append(paths, dataDir)
		}
	}
	return paths
}

// Path is the data folder's.
func (d *Dir) Path() string { return d.dataDir }

// Others returns the default data folder, and every other that a call has used since
// the node booted, but for this one. They share its locks, and are closed with it.
func (d *Dir) Others() []*Dir {
	if d.opened == nil {
		d.opened = []*Dir{d}
		for _, dataDir := range slices.DeleteFunc(d.registered(), func(p string) bool { return p == d.dataDir }) {
			other := &Dir{Log: d.Log, shared: d.shared, dataDir: dataDir, id: idOf(dataDir)}
			if err := d.host.Do(func() error { other.data = openPlace(dataDir, ReadOnly); return nil }); err != nil {
				other.data.err = err
			}
			if slices.ContainsFunc(d.opened, other.isAlias) {
				other.data.folder.Close()
			} else {
				d.opened = append(d.opened, other)
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(d.opened), func(other *Dir) bool { return other == d })
}

// isAlias reports whether two paths lead to one folder.
func (d *Dir) isAlias(other *Dir) bool {
	if d.data.err != nil || other.data.err != nil {
		return false
	}
	a, _ := d.data.folder.Stat()
	b, _ := other.data.folder.Stat()
	return os.SameFile(a, b)
}
