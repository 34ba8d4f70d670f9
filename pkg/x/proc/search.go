package proc

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// NestedVariable is set for every system tool that is run. A stand-in for such
// a tool, reached by a copy or through a script, sees it and refuses to run,
// rather than look for the tool again.
const NestedVariable = "XTABLES_SEARCH_NESTED"

// Folders lists where system tools are looked for: PATH, then the usual places,
// then those of k3s, which bundles an iptables for hosts that have none.
func Folders() []string {
	var folders []string
	const k3s = "/var/lib/rancher/k3s/data/current/bin"
	usual := []string{"/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/bin", "/bin", k3s + "/aux", k3s}
	for _, folder := range append(filepath.SplitList(os.Getenv("PATH")), usual...) {
		if filepath.IsAbs(folder) && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return folders
}

// ToolEnvironment is the environment for a system tool whose messages are
// read. Variables that name files mean nothing in another mount namespace, so
// they are dropped when the tool is elsewhere.
func ToolEnvironment(elsewhere bool) []string {
	env := os.Environ()
	if elsewhere {
		env = slices.DeleteFunc(env, func(variable string) bool {
			return strings.HasPrefix(variable, "LD_") || strings.HasPrefix(variable, "XTABLES_")
		})
	}
	return append(env, "LC_ALL=C", "PATH="+strings.Join(Folders(), ":"), NestedVariable+"=1")
}
