package layout

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

const k3s = "k3s"

// findK3s falls back on the folders of its own flannel until it has written its containerd's settings.
func findK3s() ([]Runtime, error) {
	return findRancher(k3s, func(data string) (confDir, binDir string) {
		// Releases before October 2024 have no data/cni.
		return data + "/agent/etc/cni/net.d", firstExisting(data+"/data/cni", data+"/data/current/bin")
	})
}

func findRKE2() ([]Runtime, error) {
	return findRancher("rke2", func(string) (confDir, binDir string) { return netconf.DefaultConfDir, netconf.DefaultBinDir })
}

func findRancher(name string, defaults func(dataDir string) (confDir, binDir string)) ([]Runtime, error) {
	data := rancherDataDir(name)
	if config := data + "/agent/etc/containerd/config.toml"; exists(config) {
		return readContainerd(name, config)
	}
	if !exists(data+"/agent") && !exists(data+"/data") {
		return nil, nil
	}
	confDir, binDir := defaults(data)
	return []Runtime{{name, confDir, []string{binDir}}}, nil
}

// rancherDataDir looks for data-dir in the settings, and in the systemd unit that the
// install script writes. It reads both as words, because linking a YAML decoder
// for this one key would add 0.2 ms to every call of the plugin.
func rancherDataDir(name string) string {
	config := "/etc/rancher/" + name + "/config.yaml"
	var words []string
	for _, path := range slices.Concat([]string{config}, glob(config+".d/*.y*ml"), glob("/etc/systemd/system/"+name+"*.service*")) {
		text, _ := netconf.ReadFile(path)
		for line := range strings.Lines(string(text)) {
			line, _, _ = strings.Cut(line, "#")
			words = append(words, strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune("\ufeff \t\r\n'\"\\:,{}", r) })...)
		}
	}
	dir := pathArgument(words, "data-dir", "--data-dir", "-d", strings.ToUpper(name)+"_DATA_DIR")
	return filepath.Clean(cmp.Or(dir, "/var/lib/rancher/"+name))
}
