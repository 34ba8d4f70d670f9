package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
)

// stampOf returns a text that changes with any of the files that the folders lead to. Unlike an inotify
// watch, it holds when a folder is missing, or when a folder or a link above it is replaced.
func stampOf(place mountns.Namespace, folders []string) string {
	var stamp strings.Builder
	_ = place.Do(func() error { // a place that cannot be entered has no files
		for _, folder := range folders {
			entries, _ := os.ReadDir(folder)
			for _, entry := range entries {
				// A draft does not count, or an install that fails would wake the agent for the next.
				info, err := os.Stat(filepath.Join(folder, entry.Name()))
				if err == nil && !info.IsDir() && !install.IsDraft(entry.Name()) {
					fmt.Fprintln(&stamp, info.Name(), info.Mode(), info.Size(), info.ModTime().UnixNano())
				}
			}
		}
		return nil
	})
	return stamp.String()
}

// lastPodChange is when a runtime last cached an ADD, or dropped one.
func lastPodChange(place mountns.Namespace) (latest int64) {
	for _, folder := range netconf.CacheDirs {
		if info, err := os.Stat(filepath.Join(place.Dir(), folder)); err == nil {
			latest = max(latest, info.ModTime().UnixNano())
		}
	}
	return latest
}
