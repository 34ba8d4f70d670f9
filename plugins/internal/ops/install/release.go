package install

import (
	"bytes"
	"io"
	"math"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// Release has the plugins that came with the running program, by type. They are opened before
// anything is replaced, since they may be in the folder that they go to, or outside the host's root.
type Release map[string]*os.File

// OpenRelease finds the plugins beside the running program. Even with an error
// the release has those that were found, and must be closed.
func OpenRelease() (Release, error) {
	const running = "/proc/self/exe"
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	release := Release{}
	for _, name := range []string{netconf.Shim, netconf.Wrapper} {
		path := filepath.Join(filepath.Dir(self), name)
		if netconf.Identify(running) == name {
			path = running // it may have another name, or none any more
		}
		file, err := os.Open(path)
		if err != nil {
			return release, cause.Wrap(cause.BinaryMissing, err).WithRemedy("put " + name + " beside " + self)
		}
		release[name] = file
	}
	return release, nil
}

// Close closes the files.
func (r Release) Close() {
	for _, file := range r {
		file.Close()
	}
}

func (r Release) content(name string) io.Reader {
	return io.NewSectionReader(r[name], 0, math.MaxInt64)
}

// matches reports whether a file is executable and has the same bytes as the release's plugin. It
// compares them piece by piece, because the agent has little memory.
func (r Release) matches(name, path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Mode()&0o100 == 0 {
		return false
	}
	ours, want, got := r.content(name), make([]byte, 64<<10), make([]byte, 64<<10)
	for {
		wantSize, end := io.ReadFull(ours, want)
		gotSize, _ := io.ReadFull(file, got)
		if same := bytes.Equal(want[:wantSize], got[:gotSize]); !same || end != nil {
			return same
		}
	}
}

// Outdated returns the files in a folder that `install --binaries-only` would replace.
func (r Release) Outdated(dir string) (paths []string) {
	f := &folder{path: dir}
	expected := f.taken()
	expected[netconf.Shim], expected[netconf.Wrapper] = netconf.Shim, netconf.Wrapper
	for _, name := range expected.sorted() {
		ours, path := expected[name], f.plugin(name)
		if r[ours] != nil && !isAbsent(path) && !r.matches(ours, path) {
			paths = append(paths, path)
		}
	}
	return paths
}
