package install

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// A folder has wrappedFormat while iptables-shim has another plugin's name there. A release that knows only
// plainFormat then refuses the folder, where its purge would remove the originals that every ADD needs.
const (
	plainFormat   = 1
	wrappedFormat = 2
)

// journal is what install knows of a folder beyond what its files show.
type journal struct {
	// Format is 0 if the journal is lost, or there never was one.
	Format int `json:"format"`
	// ConfDirs are those that install was given.
	ConfDirs []string `json:"confDirs"`
	// Files are the conflists that an earlier release edited, and that have not been put back.
	Files []editedFile `json:"files,omitempty"`
}

type editedFile struct {
	Path    string           `json:"path"`
	Network string           `json:"network,omitempty"`
	Changes []netconf.Change `json:"changes"`
}

func (f *folder) hasJournal() bool { return f.journal.Format != 0 }

func (f *folder) hasEdits() bool { return len(f.journal.Files) > 0 }

func (f *folder) readJournal() error {
	path := f.own(layout.Journal)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	err = json.Unmarshal(text, &f.journal)
	if f.journal.Format > wrappedFormat {
		summary := fmt.Sprintf("%s has format %d, and this release reads up to %d", path, f.journal.Format, wrappedFormat)
		return cause.New(cause.VersionSkew, summary).WithRemedy("run `" + f.plugin(netconf.Shim) + " uninstall` first")
	}
	if err != nil || f.journal.Format < plainFormat {
		f.journal = journal{}
		f.note(path, "it is damaged, and is ignored")
	}
	return nil
}

// writeJournal takes the names that are ours, or are about to be.
func (f *folder) writeJournal(ours names) error {
	f.journal.Format = plainFormat
	if slices.Contains(slices.Collect(maps.Values(ours)), netconf.Wrapper) {
		f.journal.Format = wrappedFormat
	}
	if f.DryRun {
		return nil
	}
	return writeJSON(f.own(layout.Journal), f.journal, 0o755)
}

// writeJournals ends a run. An empty journal stays, or the next run would take it for lost.
func (r *run) writeJournals() (err error) {
	for _, f := range r.folders {
		if !r.editsRemain {
			f.journal.Files = nil
		}
		if f.hasJournal() && !r.failed {
			err = errors.Join(err, f.writeJournal(f.taken()))
		}
	}
	return err
}

// lists goes by names, since a file may be renamed, Multus copies it, and a snap's refresh moves its folder.
func (j journal) lists(path, network string, change netconf.Change) bool {
	return slices.ContainsFunc(j.Files, func(file editedFile) bool {
		isSame := filepath.Base(file.Path) == filepath.Base(path) || network != "" && file.Network == network
		return isSame && slices.Contains(file.Changes, change)
	})
}
