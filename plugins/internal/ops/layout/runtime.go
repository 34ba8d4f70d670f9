package layout

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// Runtime is a container runtime on the node, with the folders that its settings give.
type Runtime struct {
	Name    string `json:"name"`
	ConfDir string `json:"confDir"`
	// BinDirs are in the order in which it searches them.
	BinDirs []string `json:"binDirs"`
}

// usualBinDirs are where distributions put plugins, in the order in which nerdctl tries them.
var usualBinDirs = []string{netconf.DefaultBinDir, "/usr/local/libexec/cni", "/usr/local/lib/cni", "/usr/libexec/cni", "/usr/lib/cni"}

// findRuntimes returns those that use CNI. The error tells of settings that cannot be read.
func findRuntimes() (runtimes []Runtime, err error) {
	for _, find := range []func() ([]Runtime, error){findK3s, findRKE2, findContainerd, findPodman, findNerdctl} {
		found, unreadable := find()
		err = errors.Join(err, unreadable)
		for _, r := range found {
			r.ConfDir = usualName(r.ConfDir, netconf.DefaultConfDir)
			for i, dir := range r.BinDirs {
				r.BinDirs[i] = usualName(dir, netconf.DefaultBinDir)
			}
			if !slices.ContainsFunc(runtimes, r.sameAs) {
				runtimes = append(runtimes, r)
			}
		}
	}
	return runtimes, err
}

// sameAs is true for a runtime that was found twice, as k3s is through its own containerd.
func (r Runtime) sameAs(earlier Runtime) bool {
	return (r.Name == earlier.Name || r.Name == containerd) && r.ConfDir == earlier.ConfDir && slices.Equal(r.BinDirs, earlier.BinDirs)
}

// usualName prefers the usual name of a folder that has two, since a DaemonSet mounts that one for writing.
func usualName(dir, usual string) string {
	if sameDir(dir, usual) {
		return usual
	}
	return filepath.Clean(dir)
}

// readTOML decodes a file over what settings holds already. A file that does not exist changes nothing.
func readTOML[T containerdConfig | containersConf | nerdctlConfig](path string, settings *T) error {
	text, err := netconf.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = toml.Unmarshal(text, settings)
	}
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, column := syntax.Position()
		return fmt.Errorf("%s: line %d, column %d: %w", path, line, column, err)
	} else if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func hasProgram(name string) bool {
	_, found := netconf.Find(name, []string{"/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin"})
	return found
}

// commandLines returns the arguments of each running process of a program. It
// leaves out those in containers, whose paths are not the node's.
func commandLines(program string) (lines [][]string) {
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		dir := "/proc/" + process.Name()
		if name, _ := os.ReadFile(dir + "/comm"); string(bytes.TrimSpace(name)) == program && sameDir(dir+"/root", "/") {
			line, _ := os.ReadFile(dir + "/cmdline")
			lines = append(lines, strings.Split(string(line), "\x00"))
		}
	}
	return lines
}

// pathArgument returns the absolute path that follows the last of the names, after a space or "=".
func pathArgument(words []string, names ...string) (path string) {
	for i, word := range words {
		name, value, joined := strings.Cut(word, "=")
		if !joined && i+1 < len(words) {
			value = words[i+1]
		}
		if slices.Contains(names, name) && filepath.IsAbs(value) {
			path = value
		}
	}
	return path
}

// glob is for patterns that match nothing if they are malformed.
func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern)
	return paths
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// firstExisting returns the first path if none exists.
func firstExisting(paths ...string) string { return paths[max(0, slices.IndexFunc(paths, exists))] }
