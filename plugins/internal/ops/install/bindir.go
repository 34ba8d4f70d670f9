package install

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// binDir is a folder of plugins during a run.
type binDir struct {
	*run
	path    string
	journal journal
	// placed is true once it has this release, and hasStock once stock portmap
	// has its name back. In a dry run they say what would be so.
	placed, hasStock bool
}

func binDirsOf(layouts []layout.Layout) (dirs []string) {
	for _, l := range layouts {
		for _, dir := range l.BinDirs {
			dirs = appendNew(dirs, dir)
		}
	}
	return dirs
}

// openBinDirs reads each folder's journal, once in a run.
func (r *run) openBinDirs(paths []string) (dirs []*binDir, err error) {
	for _, path := range paths {
		i := slices.IndexFunc(r.binDirs, func(d *binDir) bool { return d.path == path })
		if i < 0 {
			i, r.binDirs = len(r.binDirs), append(r.binDirs, &binDir{run: r, path: path})
			if err := r.binDirs[i].readJournal(); err != nil {
				return nil, err
			}
		}
		dirs = append(dirs, r.binDirs[i])
	}
	return dirs, nil
}

func (d *binDir) plugin(name string) string { return filepath.Join(d.path, name) }

// own is the path of a file in our subfolder. That is among the plugins, and not
// in a data folder, so that it is removed when they are.
func (d *binDir) own(name string) string { return filepath.Join(d.path, layout.OwnDir, name) }

// setRemembered adds the folder to those that commands find without --bin-dir, or takes it out.
func (d *binDir) setRemembered(remember bool) {
	dirs := layout.RememberedBinDirs()
	if d.DryRun || remember == slices.Contains(dirs, d.path) {
		return
	}
	if dirs = slices.DeleteFunc(dirs, func(dir string) bool { return dir == d.path }); remember {
		dirs = append(dirs, d.path)
	}
	var err error
	if len(dirs) == 0 {
		err = os.Remove(layout.BinDirsFile)
	} else {
		err = writeJSON(layout.BinDirsFile, dirs, 0o700)
	}
	if err != nil && remember {
		d.note(d.path, "other commands will need --bin-dir, because it cannot be noted: "+err.Error())
	}
}
