package netconf

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"
)

// nerdctlKey is in each network that nerdctl makes.
const nerdctlKey = `"nerdctlID"`

var extensions = []string{".conflist", ".conf", ".json"}

// Files lists the files in a folder that a runtime would load, in its order, and
// then those in the subfolder that nerdctl keeps for each containerd namespace.
func Files(dir string) ([]string, error) {
	paths, err := libcni.ConfFiles(dir, extensions)
	for _, subfolder := range Subfolders(dir) {
		inside, _ := libcni.ConfFiles(subfolder, extensions)
		if slices.ContainsFunc(inside, isNerdctls) {
			paths = append(paths, inside...)
		}
	}
	return paths, err
}

func isNerdctls(path string) bool {
	text, _ := ReadFile(path)
	return bytes.Contains(text, []byte(nerdctlKey))
}

// FilesWithPlugins adds to Files those in subfolders, each of which may add a plugin to the network of that name.
func FilesWithPlugins(dir string) ([]string, error) {
	paths, err := Files(dir)
	for _, subfolder := range Subfolders(dir) {
		inside, _ := libcni.ConfFiles(subfolder, []string{".conf"})
		paths = append(paths, inside...)
	}
	return paths, err
}

// Subfolders lists the folders in a folder, and the links to folders.
func Subfolders(dir string) (subfolders []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			subfolders = append(subfolders, path)
		}
	}
	return subfolders
}

// ReadFile refuses a pipe or a device, whose reading might never end.
func ReadFile(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	return os.ReadFile(path)
}
