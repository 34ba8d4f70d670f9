package layout

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// The runtimes that make their own networks.
const (
	podman  = "podman"
	nerdctl = "nerdctl"
)

func (r Runtime) makesNetworks() bool { return r.Name == podman || r.Name == nerdctl }

type containersConf struct {
	Network struct {
		Backend string `toml:"network_backend"`
		ConfDir string `toml:"network_config_dir"`
		// BinDirs has strings, and may have the table {append = true}.
		BinDirs []any `toml:"cni_plugin_dirs"`
	}
}

func findPodman() ([]Runtime, error) {
	var backend, confDir string
	var binDirs []string
	for _, path := range containersConfFiles() {
		var conf containersConf
		if err := readTOML(path, &conf); err != nil {
			return nil, err
		}
		backend, confDir = cmp.Or(conf.Network.Backend, backend), cmp.Or(conf.Network.ConfDir, confDir)
		binDirs = mergeList(binDirs, conf.Network.BinDirs)
	}
	// Other tools share these files, so they do not show that podman is there unless they speak of CNI.
	if !hasProgram(podman) && backend == "" && confDir == "" && binDirs == nil {
		return nil, nil
	}
	chosenAtFirstRun, _ := os.ReadFile("/var/lib/containers/storage/defaultNetworkBackend")
	if cmp.Or(backend, strings.TrimSpace(string(chosenAtFirstRun))) == "netavark" {
		return nil, nil
	}
	if binDirs == nil {
		// Distributions patch this default, so only a folder that has plugins is trusted to be in it.
		binDirs = withPlugins([]string{"/usr/local/libexec/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/lib/cni", netconf.DefaultBinDir}, referencePlugins)
	}
	return []Runtime{{podman, cmp.Or(confDir, defaultConfDir()), binDirs}}, nil
}

// containersConfFiles are in the order in which they override each other.
func containersConfFiles() (paths []string) {
	if only := os.Getenv("CONTAINERS_CONF"); only != "" {
		return []string{only}
	}
	dirs := []string{"/usr/share", "/etc"}
	if isRootless() {
		dirs = append(dirs, configHome())
	}
	for _, dir := range dirs {
		path := dir + "/containers/containers.conf"
		paths = append(append(paths, path), glob(path+".d/*.conf")...)
	}
	return paths
}

// mergeList applies one file's list, which replaces the earlier ones unless it asks to be appended.
func mergeList(earlier []string, items []any) []string {
	var list []string
	keep := items == nil
	for _, item := range items {
		switch item := item.(type) {
		case string:
			list = append(list, item)
		case map[string]any:
			keep = item["append"] == true
		}
	}
	if keep {
		return slices.Concat(earlier, list)
	}
	return list
}

type nerdctlConfig struct {
	BinDir  string `toml:"cni_path"`
	ConfDir string `toml:"cni_netconfpath"`
}

func findNerdctl() ([]Runtime, error) {
	path := cmp.Or(os.Getenv("NERDCTL_TOML"), configHome()+"/nerdctl/nerdctl.toml")
	if !exists(path) && !hasProgram(nerdctl) {
		return nil, nil
	}
	dirs := usualBinDirs
	if home := os.Getenv("HOME"); isRootless() {
		dirs = append([]string{home + "/opt/cni/bin", home + "/.local/libexec/cni", home + "/.local/lib/cni"}, dirs...)
	}
	config := nerdctlConfig{BinDir: firstExisting(dirs...), ConfDir: defaultConfDir()}
	if err := readTOML(path, &config); err != nil {
		return nil, err
	}
	return []Runtime{{nerdctl, config.ConfDir, []string{config.BinDir}}}, nil
}

// isRootless is also true in the namespaces of rootless podman and nerdctl, where the user looks like root.
func isRootless() bool {
	return os.Geteuid() != 0 || cmp.Or(os.Getenv("_CONTAINERS_ROOTLESS_UID"), "0") != "0" || os.Getenv("ROOTLESSKIT_STATE_DIR") != ""
}

// configHome is /etc for root.
func configHome() string {
	if dir, err := os.UserConfigDir(); err == nil && isRootless() {
		return dir
	}
	return "/etc"
}

func defaultConfDir() string { return configHome() + "/cni/net.d" }
