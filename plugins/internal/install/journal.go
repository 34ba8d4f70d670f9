package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

const (
	journalName   = "journal.json"
	journalFormat = 1
)

// journal tells install's changes from those that somebody else made. It is
// written before they are, so it may list some that never were.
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

func (r *run) readJournal() error {
	path := r.own(journalName)
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	default:
		err = json.Unmarshal(text, &r.journal)
		if r.journal.Format > journalFormat {
			return cause.New(cause.VersionSkew, fmt.Sprintf("%s has format %d, and this release reads up to %d", path, r.journal.Format, journalFormat)).
				WithRemedy("run `" + r.bin("portmap-shim") + " uninstall` first, and delete that file")
		}
		if err != nil || r.journal.Format < 1 {
			r.journal = journal{}
			r.Report(Action{Kind: Note, Path: path, Detail: "it is damaged, and counts as lost"})
		}
	}
	r.journal.ConfDirs = including(r.journal.ConfDirs, r.Site.ConfDir)
	for _, dir := range r.Site.Dirs {
		r.journal.DataDirs = including(r.journal.DataDirs, dir.Node.Settings.DataDir)
	}
	return nil
}

func including(list []string, one string) []string {
	if slices.Contains(list, one) {
		return list
	}
	return append(list, one)
}

func (r *run) writeJournal() error {
	r.journal.Format = journalFormat
	text, err := json.MarshalIndent(r.journal, "", "  ")
	if err != nil || r.DryRun {
		return err
	}
	path := r.own(journalName)
	discardDraft(path)
	text = append(text, '\n')
	if old, _ := os.ReadFile(path); bytes.Equal(old, text) {
		return nil
	}
	if err := os.MkdirAll(r.own(""), 0o755); err != nil {
		return err
	}
	return replace(path, func(draft string) error { return create(draft, text, 0o644) })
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

// find returns the journal's account of a change that a file shows.
func (j *journal) find(file confFile, change netconf.Change) (netconf.Change, bool) {
	if entry := j.entryOf(file); entry != nil {
		if i := slices.IndexFunc(entry.Changes, change.Is); i >= 0 {
			return entry.Changes[i], true
		}
	}
	return change, false
}
