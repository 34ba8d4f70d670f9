package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

const journalFormat = 1

// journal separates install's changes from those that somebody else made. It is
// written first, so it may list changes that were never made.
type journal struct {
	// Format is 0 if the journal is lost, or there never was one.
	Format int `json:"format"`
	// ConfDirs are all that install was run on, and DataDirs all that their networks named.
	ConfDirs []string     `json:"confDirs"`
	DataDirs []string     `json:"dataDirs"`
	Files    []editedFile `json:"files,omitempty"`
}

type editedFile struct {
	Path string `json:"path"`
	// Network finds the file again if it is renamed.
	Network string           `json:"network,omitempty"`
	Changes []netconf.Change `json:"changes"`
}

func (d *binDir) readJournal() error {
	path := d.own(layout.Journal)
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	default:
		err = json.Unmarshal(text, &d.journal)
		if d.journal.Format > journalFormat {
			return cause.New(cause.VersionSkew, fmt.Sprintf("%s has format %d, and this release reads up to %d", path, d.journal.Format, journalFormat)).
				WithRemedy("run `" + d.plugin("portmap-shim") + " uninstall` first, and delete that file")
		}
		if err != nil || d.journal.Format < 1 {
			d.journal = journal{}
			d.note(path, "it is damaged, and is ignored")
		}
	}
	return nil
}

// record writes down the changes that are about to be made to the files of a folder.
func (d *binDir) record(confDir string, files []confFile, changes [][]netconf.Change) error {
	d.journal.ConfDirs = appendNew(d.journal.ConfDirs, confDir)
	for _, dir := range d.Source.Ports.State.Paths() {
		d.journal.DataDirs = appendNew(d.journal.DataDirs, dir)
	}
	for i, file := range files {
		d.journal.add(file, changes[i])
	}
	return d.writeJournal()
}

func (d *binDir) writeJournal() error {
	if d.journal.Format = journalFormat; d.DryRun {
		return nil
	}
	return writeJSON(d.own(layout.Journal), d.journal, 0o755)
}

// entryOf returns nil for a file that install has not changed.
func (j *journal) entryOf(file confFile) *editedFile {
	i := slices.IndexFunc(j.Files, func(entry editedFile) bool { return entry.Path == file.path || isSameFile(entry.Path, file.path) })
	if i < 0 {
		i = slices.IndexFunc(j.Files, func(entry editedFile) bool {
			return entry.Network != "" && entry.Network == file.Network() && isAbsent(entry.Path)
		})
	}
	if i < 0 {
		return nil
	}
	return &j.Files[i]
}

func (j *journal) add(file confFile, changes []netconf.Change) {
	if len(changes) == 0 {
		return
	}
	entry := j.entryOf(file)
	if entry == nil {
		j.Files = append(j.Files, editedFile{})
		entry = &j.Files[len(j.Files)-1]
	}
	older := slices.DeleteFunc(entry.Changes, func(old netconf.Change) bool { return slices.ContainsFunc(changes, old.Is) })
	*entry = editedFile{file.path, file.Network(), append(older, changes...)}
}

func (j *journal) keepOnly(files []confFile) {
	var kept []editedFile
	for _, file := range files {
		if entry := j.entryOf(file); entry != nil {
			kept = append(kept, *entry)
		}
	}
	j.Files = kept
}

// find returns the journal's record of a change that a file has.
func (j *journal) find(file confFile, change netconf.Change) (netconf.Change, bool) {
	if entry := j.entryOf(file); entry != nil {
		if i := slices.IndexFunc(entry.Changes, change.Is); i >= 0 {
			return entry.Changes[i], true
		}
	}
	// Multus copies the node's main conflist into its own, with our changes.
	copied := func(entry editedFile) bool {
		return entry.Network == change.Delegate &&
			slices.ContainsFunc(entry.Changes, func(c netconf.Change) bool { return c.Kind == change.Kind && c.Type == change.Type })
	}
	return change, change.Delegate != "" && slices.ContainsFunc(j.Files, copied)
}
