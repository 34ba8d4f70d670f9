package install

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pmezard/go-difflib/difflib"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// confFile is a file from which a runtime takes plugins.
type confFile struct {
	// dir is the runtime's folder, through which it finds the file at path.
	dir, path string
	netconf.Document
	// err is why it cannot be edited. The Document is then empty, and unparsed has its text.
	err      error
	unparsed []byte
}

// readConfFiles returns each file once, however many names it has.
func (r *run) readConfFiles(dirs ...string) (files []confFile, err error) {
	add := func(dir, path string) (subfolder string) {
		if slices.ContainsFunc(files, func(seen confFile) bool { return isSameFile(seen.path, path) }) {
			return ""
		}
		if !r.DryRun {
			cleanUpAfterKill(path)
		}
		file := confFile{dir: dir, path: path}
		file.err = file.read()
		if files = append(files, file); !file.HasSubfolder() {
			return ""
		}
		return filepath.Join(filepath.Dir(path), file.Network())
	}
	for _, dir := range dirs {
		paths, err := netconf.Files(dir)
		if err != nil {
			return nil, err
		}
		if !r.DryRun {
			_ = os.Remove(reloadTrigger(dir)) // there only after a kill
		}
		for _, path := range paths {
			for _, path := range netconf.PluginFiles(add(dir, path)) {
				add(dir, path)
			}
		}
	}
	return files, nil
}

func (f *confFile) read() error {
	text, err := netconf.ReadFile(f.path)
	if err != nil {
		return err
	}
	if f.Document, err = netconf.ParseDocument(text, filepath.Ext(f.path) == ".conflist"); err != nil {
		f.unparsed = text
	}
	return err
}

// names reports whether the file has a plugin of the type, or may have once it is corrected.
func (f confFile) names(pluginType string) bool {
	if f.err != nil {
		return strings.Contains(string(f.unparsed), `"`+pluginType+`"`)
	}
	return slices.Contains(f.Types(), pluginType)
}

func (f confFile) namesOurs() bool { return f.names(netconf.Shim) || f.names(netconf.Wrapper) }

func (f confFile) mapsPorts() bool { return f.names(netconf.Shim) || f.names(netconf.Stock) }

// edit gives the file a new text.
func (r *run) edit(file *confFile, next netconf.Document, details []string) bool {
	action := Action{Kind: Edit, Path: file.path, Detail: strings.Join(details, ", "), Diff: diff(file.path, file.Text, next.Text)}
	done := r.do(action, func() error {
		// containerd reloads when a file in its folder is removed, but it sees no edit behind
		// a link or in a subfolder. After a kill it is the next run that removes this one.
		_ = create(reloadTrigger(file.dir), strings.NewReader(""), 0o600)
		defer os.Remove(reloadTrigger(file.dir))
		return rewriteFile(file.path, file.Text, next.Text)
	})
	if done {
		file.Document = next
	}
	return done
}

func reloadTrigger(dir string) string { return filepath.Join(dir, ".portmap-shim.reload") }

func diff(path string, before, after []byte) string {
	lines := func(text []byte) []string {
		all := slices.Collect(strings.Lines(string(text)))
		if last := &all[len(all)-1]; !strings.HasSuffix(*last, "\n") {
			*last += "\n\\ No newline at end of file\n"
		}
		return all
	}
	// Writing to memory cannot fail.
	text, _ := difflib.GetUnifiedDiffString(difflib.UnifiedDiff{A: lines(before), B: lines(after), FromFile: path, ToFile: path, Context: 3})
	return text
}
