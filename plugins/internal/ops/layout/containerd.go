package layout

import (
	"cmp"
	"errors"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

const (
	containerd     = "containerd"
	containerdTOML = "/etc/containerd/config.toml"
)

// criPlugins are the names of the plugin that has the CNI settings, in versions 1, 2 and 3 of the file.
var criPlugins = []string{"cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"}

type containerdConfig struct {
	Imports         []string
	DisabledPlugins []string `toml:"disabled_plugins"`
	Plugins         map[string]struct {
		CNI struct {
			BinDir  string   `toml:"bin_dir"`
			BinDirs []string `toml:"bin_dirs"`
			ConfDir string   `toml:"conf_dir"`
		}
	}
}

func findContainerd() (runtimes []Runtime, err error) {
	var paths []string
	for _, arguments := range commandLines(containerd) {
		// k3s hides the arguments of its containerd, which does not read the usual file.
		if path := pathArgument(arguments, "-c", "--config", "-config"); path != "" {
			paths = append(paths, path)
		}
	}
	if paths == nil && (exists(containerdTOML) || hasProgram(containerd)) {
		paths = []string{containerdTOML}
	}
	for _, path := range paths {
		found, unreadable := readContainerd(containerd, path)
		runtimes, err = append(runtimes, found...), errors.Join(err, unreadable)
	}
	return runtimes, err
}

// readContainerd follows a file's imports, in which a later setting replaces an
// earlier one. It returns no runtime if CRI is turned off, as Docker's package has it.
func readContainerd(name, path string) ([]Runtime, error) {
	r := Runtime{Name: name, ConfDir: netconf.DefaultConfDir, BinDirs: []string{netconf.DefaultBinDir}}
	for paths, i := []string{path}, 0; i < len(paths); i++ {
		var config containerdConfig
		if err := readTOML(paths[i], &config); err != nil {
			return nil, err
		}
		if paths[i] == containerdTOML && config.Imports == nil {
			config.Imports = []string{"conf.d/*.toml"}
		}
		for _, plugin := range criPlugins {
			if slices.Contains(config.DisabledPlugins, plugin) {
				return nil, nil
			}
			cni := config.Plugins[plugin].CNI
			r.ConfDir = cmp.Or(cni.ConfDir, r.ConfDir)
			if cni.BinDir != "" {
				r.BinDirs = []string{cni.BinDir}
			} else if len(cni.BinDirs) > 0 {
				r.BinDirs = cni.BinDirs
			}
		}
		for _, pattern := range config.Imports {
			if !filepath.IsAbs(pattern) {
				pattern = filepath.Join(filepath.Dir(paths[i]), pattern)
			}
			paths = addPaths(paths, glob(pattern)...)
		}
	}
	return []Runtime{r}, nil
}
