package delegate

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const (
	reportName  = "report"
	linksPrefix = "links"
)

// makeLinks makes a folder for one run, with the six commands and an empty report.
func makeLinks(call Call) (dir string, err error) {
	shim := call.Shim
	if _, err := os.Stat(shim); err != nil {
		moved, ok := netconf.Find(netconf.Wrapper, filepath.SplitList(call.Path))
		if !ok {
			return "", cause.Wrap(cause.BinaryMissing, err).WithRemedy("put iptables-shim back")
		}
		shim = moved
	}
	_ = os.MkdirAll(state.RunDir, 0o700) // the next line tells
	if dir, err = os.MkdirTemp(state.RunDir, linksPrefix); err != nil {
		if dir, err = os.MkdirTemp("", "iptables-shim"); err != nil {
			return "", cause.Of(err).WithRemedy("make " + state.RunDir + " writable")
		}
	}
	err = os.WriteFile(filepath.Join(dir, reportName), nil, 0o600)
	for _, family := range xtables.Families() {
		for _, tool := range xtables.Tools() {
			err = cmp.Or(err, os.Symlink(shim, filepath.Join(dir, family.Command()+string(tool))))
		}
	}
	return dir, err
}

// sweepLinks removes the folders that are older than any call can be.
func sweepLinks(run *os.Root) {
	if run == nil {
		return
	}
	names, _ := fs.Glob(run.FS(), linksPrefix+"*")
	for _, name := range names {
		if info, err := run.Stat(name); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
			_ = run.RemoveAll(name) // the next sweep tries again
		}
	}
}
