package layout

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// What install leaves on the node, by which a later command finds its folders.
const (
	// OwnDir is install's subfolder among the plugins, and Journal is the file in it that lists its edits.
	OwnDir  = "portmap-shim.d"
	Journal = "journal.json"
	// BinDirsFile lists the folders of plugins that were given with --bin-dir and would not be found otherwise.
	BinDirsFile = "/var/lib/cni/portmap-shim/bin-dirs.json"
)

// RememberedBinDirs returns what BinDirsFile lists.
func RememberedBinDirs() (dirs []string) {
	text, _ := os.ReadFile(BinDirsFile)
	_ = json.Unmarshal(text, &dirs) // a damaged file costs only the need for --bin-dir
	return dirs
}

// hasInstall also knows an install whose journal is lost.
func hasInstall(binDir string) bool {
	return exists(filepath.Join(binDir, OwnDir)) || exists(filepath.Join(binDir, netconf.Shim))
}

// installedConfDirs returns the folders of conflists that install was run on with a folder of plugins.
func installedConfDirs(binDir string) []string {
	var journal struct{ ConfDirs []string }
	text, _ := os.ReadFile(filepath.Join(binDir, OwnDir, Journal))
	_ = json.Unmarshal(text, &journal) // install reports a damaged one
	return journal.ConfDirs
}
