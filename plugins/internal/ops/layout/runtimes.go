package layout

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// Nomad builds its network in memory, so it maps ports without any conflist.
const Nomad = "nomad"

// Runtime is a container runtime on the node, with folders that its settings name. One that names
// several folders of conflists is listed once for each.
type Runtime struct {
	Name    string   `json:"name"`
	ConfDir string   `json:"confDir"`
	BinDirs []string `json:"binDirs"`
}

// program is a runtime, and the patterns of the files that may hold its settings.
type program struct {
	name  string
	files []string
}

func programs() []program {
	home := configHome()
	units := func(name string) string { return "/etc/systemd/system/" + name + "*.service*" }
	return []program{
		{"k3s", []string{"/etc/rancher/k3s/config.yaml*", units("k3s")}},
		{"rke2", []string{"/etc/rancher/rke2/config.yaml*", units("rke2")}},
		{"k0s", []string{"/etc/k0s/containerd.*"}},
		{"microk8s", []string{"/var/snap/microk8s/*/args/containerd.toml"}},
		{"containerd", []string{"/etc/containerd/*.toml", "/etc/containerd/*.d"}},
		{"crio", []string{"/etc/crio/crio.conf*"}},
		{"cri-dockerd", []string{units("cri-docker"), "/usr/lib/systemd/system/cri-docker*.service"}},
		{"podman", []string{
			"/usr/share/containers/containers.conf*", "/etc/containers/containers.conf*",
			home + "/containers/containers.conf*", os.Getenv("CONTAINERS_CONF"),
		}},
		{"nerdctl", []string{home + "/nerdctl/nerdctl.toml", os.Getenv("NERDCTL_TOML")}},
		{Nomad, []string{"/etc/nomad.d"}},
	}
}

// findRuntimes returns those that run or have settings. The error tells of files that cannot be read.
func findRuntimes() (runtimes []Runtime, err error) {
	running := processesByName()
	for _, p := range programs() {
		s := &settings{binDirs: []string{}}
		for _, process := range running[p.name] {
			s.readArguments(process)
		}
		s.readFiles(p.files...)
		if p.name == "k3s" || p.name == "rke2" {
			s.readRancher(p.name)
		}
		err = errors.Join(err, s.err)
		if s.files == nil && len(s.binDirs) == 0 && running[p.name] == nil {
			continue
		}
		// Other settings may leave the default in force, as beside a runtime class.
		for _, dir := range addPaths(s.confDirs, defaultConfDir()) {
			runtimes = append(runtimes, Runtime{p.name, dir, s.binDirs})
		}
	}
	return runtimes, err
}

// readRancher adds what k3s and RKE2 keep in their data folder.
func (s *settings) readRancher(name string) {
	for _, data := range append(s.dataDirs, "/var/lib/rancher/"+name) {
		s.readFiles(data+"/agent/etc/containerd/*.toml", data+"/agent/etc/containerd/*.d")
		s.confDirs = addPaths(s.confDirs, data+"/agent/etc/cni/net.d")
		// Releases before October 2024 have no data/cni.
		if dirs := filter([]string{data + "/data/cni", data + "/data/current/bin"}, hasFiles); dirs != nil {
			s.binDirs = addPaths(s.binDirs, dirs[0])
		}
	}
}

// processesByName returns the folders in /proc.
func processesByName() map[string][]string {
	processes := map[string][]string{}
	files, _ := filepath.Glob("/proc/[0-9]*/comm")
	for _, file := range files {
		text, _ := os.ReadFile(file)
		name := strings.TrimSpace(string(text))
		processes[name] = append(processes[name], filepath.Dir(file))
	}
	return processes
}

// configHome is /etc, except in the namespaces of rootless podman and nerdctl, where the user looks like root.
func configHome() string {
	rootless := cmp.Or(os.Getenv("_CONTAINERS_ROOTLESS_UID"), "0") != "0" || os.Getenv("ROOTLESSKIT_STATE_DIR") != ""
	if dir, err := os.UserConfigDir(); err == nil && rootless {
		return dir
	}
	return "/etc"
}

func defaultConfDir() string { return configHome() + "/cni/net.d" }
