package layout

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// referencePlugins show a folder of plugins where no conflist names any.
var referencePlugins = []string{netconf.Stock, "bridge", "host-local", "loopback"}

func sameDir(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return filepath.Clean(a) == filepath.Clean(b) || os.SameFile(first, second)
}

// Contains reports whether one of the paths leads to the same file as path.
func Contains(paths []string, path string) bool {
	return slices.ContainsFunc(paths, func(other string) bool { return sameDir(other, path) })
}

// addPaths appends the paths that the list does not have yet, under any name.
func addPaths(list []string, paths ...string) []string {
	for _, path := range paths {
		if !Contains(list, path) {
			list = append(list, path)
		}
	}
	return list
}

// withPlugins returns the folders that have a plugin of one of the types.
func withPlugins(dirs, types []string) []string {
	return filter(dirs, func(dir string) bool {
		return slices.ContainsFunc(types, func(name string) bool {
			_, found := netconf.Find(name, []string{dir})
			return found
		})
	})
}

func filter[T any](items []T, keep func(T) bool) (kept []T) {
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// prefer narrows the items to those that pass a test, unless none does.
func prefer[T any](items []T, test func(T) bool) []T {
	if kept := filter(items, test); kept != nil {
		return kept
	}
	return items
}
