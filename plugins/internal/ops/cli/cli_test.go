package cli

import (
	"slices"
	"strings"
	"testing"
)

func TestBinDirTakesThePlaceOfItsVariable(t *testing.T) {
	t.Setenv("PORTMAP_SHIM_BIN_DIR", "/default")
	for line, want := range map[string][]string{
		"list":                              {"/default"},
		"install --bin-dir=":                {"/default"},
		"install --bin-dir /a --bin-dir /b": {"/a", "/b"},
		"uninstall --bin-dir /a":            {"/a"},
		"doctor --bin-dir /a":               {"/a"},
	} {
		var a app
		root := a.root()
		// A host root that does not exist ends the command before it looks at the node.
		root.SetArgs(append(strings.Fields(line), "--host-root", t.TempDir()+"/absent"))
		if err := root.Execute(); err == nil || !slices.Equal(a.BinDirs, want) {
			t.Errorf("%s: got %q and %v, want %q", line, a.BinDirs, err, want)
		}
	}
}
