package layout

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// What install leaves on the node, by which a later command finds its folders.
const (
	// Journal is install's file in netconf.OwnDir.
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
	_, hasShim := netconf.Find(netconf.Shim, []string{binDir})
	_, err := os.Stat(filepath.Join(binDir, netconf.OwnDir))
	return hasShim || err == nil
}

// installedConfDirs returns the folders of conflists that install was run on with a folder of plugins.
func installedConfDirs(binDir string) []string {
	var journal struct{ ConfDirs []string }
	text, _ := os.ReadFile(filepath.Join(binDir, netconf.OwnDir, Journal))
	_ = json.Unmarshal(text, &journal) // install reports a damaged one
	return journal.ConfDirs
}
