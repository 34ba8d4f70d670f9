package delegate

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const linksPrefix = "links"

// links is the folder for one run of a delegate. It has the six commands, and the
// named pipe to which they report. A file would lose their reports on a full disk.
type links struct {
	dir    string
	report *os.File
}

// commands say, for each family, which file a delegate's iptables commands lead to. That is iptables-shim
// where the file is empty. The commands of a family that is absent stay those on the runtime's PATH.
type commands map[xtables.Family]string

func (e *execution) makeLinks() (l links, err error) {
	shim := e.Shim
	if _, gone := os.Stat(shim); gone != nil {
		if shim, err = invoke.FindInPath(netconf.Wrapper, filepath.SplitList(e.Path)); err != nil {
			return l, cause.Wrap(cause.BinaryMissing, gone).WithRemedy("put iptables-shim back")
		}
	}
	_ = os.MkdirAll(state.RunDir, 0o700) // the next line tells
	if l, err = linksIn(state.RunDir, linksPrefix, shim, e.commands); err != nil {
		if l, elsewhere := linksIn(os.TempDir(), netconf.Wrapper, shim, e.commands); elsewhere == nil {
			return l, nil
		}
		return l, cause.Of(err).WithRemedy("make " + state.RunDir + " writable")
	}
	return l, nil
}

func linksIn(parent, prefix, shim string, targets commands) (l links, err error) {
	if l.dir, err = os.MkdirTemp(parent, prefix); err != nil {
		return l, err
	}
	report := filepath.Join(l.dir, "report")
	err = os.NewSyscallError("mkfifo "+report, unix.Mkfifo(report, 0o600))
	for family, target := range targets {
		for _, tool := range xtables.Tools() {
			err = cmp.Or(err, os.Symlink(cmp.Or(target, shim), filepath.Join(l.dir, family.Command()+string(tool))))
		}
	}
	if err == nil {
		l.report, err = os.OpenFile(report, os.O_RDONLY|unix.O_NONBLOCK, 0)
	}
	if err != nil {
		l.remove()
	}
	return l, err
}

func (l links) remove() {
	l.report.Close()
	_ = os.RemoveAll(l.dir) // sweepLinks tries again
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
