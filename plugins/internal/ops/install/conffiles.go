package install

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pmezard/go-difflib/difflib"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// reloadTrigger is made and removed around an edit. containerd reloads when a file in its
// folder is removed, but it sees no edit behind a link or in a subfolder.
const reloadTrigger = ".portmap-shim.reload"

// undoRule says whether a change is to go. Its editors are the folders whose journals list it.
type undoRule func(change netconf.Change, editors []*folder) bool

// undoEdits takes our plugins out of the conflists as far as a rule says, and returns the files that still name one.
func (r *run) undoEdits(rule undoRule) (naming []string) {
	var dirs []string
	for _, l := range r.Layouts.All {
		dirs = append(dirs, l.ConfDir)
	}
	for _, f := range r.folders {
		dirs = append(dirs, f.journal.ConfDirs...)
	}
	for _, dir := range slices.Compact(slices.Sorted(slices.Values(dirs))) {
		if !r.DryRun {
			_ = os.Remove(filepath.Join(dir, reloadTrigger)) // it is there only after a kill
		}
		paths, err := netconf.FilesWithPlugins(dir)
		if err != nil {
			r.fail(Edit, dir, err)
		}
		for _, path := range paths {
			text, _ := netconf.ReadFile(path) // a runtime cannot read it either
			if namesOurs(text) && namesOurs(r.undoEditsIn(dir, path, text, rule)) {
				naming = append(naming, path)
			}
		}
	}
	return naming
}

func namesOurs(text []byte) bool {
	return bytes.Contains(text, []byte(`"`+netconf.Shim+`"`)) || bytes.Contains(text, []byte(`"`+netconf.Wrapper+`"`))
}

// undoEditsIn returns the file's new text.
func (r *run) undoEditsIn(dir, path string, text []byte, rule undoRule) []byte {
	next, err := netconf.Undo(text, func(network string, change netconf.Change) bool {
		var editors []*folder
		for _, f := range r.folders {
			if f.journal.lists(path, network, change) {
				editors = append(editors, f)
			}
		}
		goes := rule(change, editors)
		r.editsRemain = r.editsRemain || !goes && editors != nil
		return goes
	})
	if err != nil {
		r.fail(Edit, path, err)
	}
	if bytes.Equal(next, text) {
		return text
	}
	r.do(Action{Kind: Edit, Path: path, Detail: "it names stock's plugins again", Diff: diff(path, text, next)}, func() error {
		trigger := filepath.Join(dir, reloadTrigger)
		_ = os.WriteFile(trigger, nil, 0o600)
		defer os.Remove(trigger)
		return overwrite(path, text, next)
	})
	return next
}

func diff(path string, before, after []byte) string {
	lines := func(text []byte) []string {
		all := slices.Collect(strings.Lines(string(text)))
		if last := &all[len(all)-1]; !strings.HasSuffix(*last, "\n") {
			*last += "\n\\ No newline at end of file\n"
		}
		return all
	}
	// Writing to memory cannot fail.
	text, _ := difflib.GetUnifiedDiffString(difflib.UnifiedDiff{
		A: lines(before), B: lines(after), FromFile: path, ToFile: path, Context: 3,
	})
	return text
}
