package install_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	usualConf = "/etc/cni/net.d"
	usualBin  = "/opt/cni/bin"
	debianBin = "/usr/lib/cni"
	k3sData   = "/var/lib/rancher/k3s"
	k3sConf   = k3sData + "/agent/etc/cni/net.d"
	k3sBin    = k3sData + "/data/cni"

	containerdTOML = "/etc/containerd/config.toml"
	containersConf = "/etc/containers/containers.conf"
)

// bare runs a story on a node that has no runtime, plugins or conflists, and whose /etc and /usr it may change.
func bare(t *testing.T, story func(node)) {
	t.Helper()
	testbed.Run(t, func(bed *testbed.Node) {
		bed.WritableSystem()
		story(node{testbed.Deployment{Node: bed}})
	})
}

func (n node) plugins(dirs ...string) {
	for _, dir := range dirs {
		n.Sh("mkdir -p " + dir + "; ln -s " + testbed.PeerDir + "/{bridge,firewall,host-local,portmap} " + dir)
	}
}

func (n node) network(dir string) { n.WriteFile(dir+"/10-pods.conflist", stock, 0o644) }

func (n node) program(name string) { n.WriteFile("/usr/local/bin/"+name, "", 0o755) }

// mapsThroughShim plays a runtime that has these folders, and judges by a packet.
func (n node) mapsThroughShim(conf string, bins ...string) {
	n.Helper()
	pod := n.BarePod(fmt.Sprint("probe", len(n.Log())))
	ports, _ := json.Marshal(map[string][]testbed.Port{"portMappings": {testbed.Map(18080, 80)}})
	call := func(verb string) {
		n.Helper()
		n.Exec([]string{testbed.Cnitool, verb, testbed.Network, pod.Netns},
			testbed.Env("CNI_PATH", strings.Join(bins, ":")), testbed.Env("NETCONFPATH", conf), testbed.Env("CAP_ARGS", string(ports))).OK()
	}
	call("add")
	pod.Serve("", 80, "probe")
	n.Client.Expect(testbed.TCP(18080), "probe")
	n.Contains(n.Rules(), "portmap-shim net=")
	call("del")
	pod.Kill()
}

func (n node) findings() string {
	n.Helper()
	var codes []string
	reply := n.Command("doctor", "--json")
	for _, finding := range testbed.Decode[struct{ Findings []struct{ Code string } }](n.Node, reply.Stdout).Findings {
		codes = append(codes, finding.Code)
	}
	return strings.Join(codes, " ")
}

// copies lists every portmap-shim that a test could have installed.
func (n node) copies() string {
	return strings.TrimSpace(n.Sh(`find /opt /var/lib /run/bin* ` + debianBin + ` -type f -name portmap-shim -printf '%h\n' 2>/dev/null | sort | xargs`))
}

func criSettings(plugin, keys string) string {
	return `[plugins."` + plugin + `".cni]` + "\r\n\t" + strings.ReplaceAll(keys, "; ", "\r\n\t") + "\r\n"
}

func TestEveryCommandFindsTheRuntimesFolders(t *testing.T) {
	t.Parallel()
	const v2, v3 = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
	for name, c := range map[string]struct {
		// files are the runtime's settings; decoy is a folder of plugins that it does not search.
		files                   map[string]string
		conf, bin, decoy, found string
	}{
		"Debian's plugins alone": {conf: usualConf, bin: debianBin},
		"containerd with no settings": {
			files: map[string]string{"/usr/local/bin/containerd": ""}, conf: usualConf, bin: usualBin, decoy: debianBin, found: "containerd",
		},
		"containerd 1": {
			files: map[string]string{containerdTOML: "version = 2\n" + criSettings(v2, `bin_dir = "/run/bin"; conf_dir = "/run/net.d/"`)},
			conf:  "/run/net.d", bin: "/run/bin", decoy: usualBin, found: "containerd",
		},
		"containerd 2 with imports": {
			files: map[string]string{
				containerdTOML:                  "version = 3\nimports = ['more/*.toml', 'config.toml']\n" + criSettings(v3, `bin_dir = '/opt/cni/bin'`),
				"/etc/containerd/more/cni.toml": criSettings(v3, `bin_dir = ''; bin_dirs = ['/run/bin-empty', '/run/bin']`),
			},
			conf: usualConf, bin: "/run/bin", decoy: usualBin, found: "containerd",
		},
		"k3s beside Docker": {
			files: map[string]string{containerdTOML: `disabled_plugins = ["cri"]`}, conf: k3sConf, bin: k3sBin, decoy: usualBin, found: "k3s",
		},
		"k3s before October 2024": {conf: k3sConf, bin: k3sData + "/data/current/bin", found: "k3s"},
		"k3s with another data folder": {
			files: map[string]string{"/etc/rancher/k3s/config.yaml.d/10.yaml": "data-dir: \"/opt/k3s\" # ours\r\n# data-dir: /mnt\r\n"},
			conf:  "/opt/k3s/agent/etc/cni/net.d", bin: "/opt/k3s/data/cni", found: "k3s",
		},
		"k3s with a data folder in its unit": {
			files: map[string]string{"/etc/systemd/system/k3s.service": "[Service]\nExecStart=/usr/local/bin/k3s \\\n    server \\\n\t'--data-dir' \\\n\t'/opt/k3s' \\\n"},
			conf:  "/opt/k3s/agent/etc/cni/net.d", bin: "/opt/k3s/data/cni", found: "k3s",
		},
		"k3s without its flannel": {
			files: map[string]string{k3sData + "/agent/etc/containerd/config.toml": "version = 3\n"}, conf: usualConf, bin: usualBin, decoy: k3sBin, found: "k3s",
		},
		"RKE2": {
			files: map[string]string{"/var/lib/rancher/rke2/agent/etc/containerd/config.toml": "version = 3\n"}, conf: usualConf, bin: usualBin, decoy: debianBin, found: "rke2",
		},
		"podman beside an unused containerd": {
			files: map[string]string{"/usr/local/bin/podman": "", "/usr/local/bin/containerd": ""}, conf: usualConf, bin: debianBin, found: "podman",
		},
		"podman with settings": {
			files: map[string]string{
				containersConf:                "[network]\ncni_plugin_dirs = ['/run/bin']\nnetwork_config_dir = '/run/net.d'\n",
				containersConf + ".d/10.conf": "[network]\ncni_plugin_dirs = ['/run/bin-empty', {append = true}]\n",
			},
			conf: "/run/net.d", bin: "/run/bin", decoy: debianBin, found: "podman",
		},
		"containerd beside podman on netavark": {
			files: map[string]string{containerdTOML: "", containersConf: "[network]\nnetwork_backend = 'netavark'\ncni_plugin_dirs = ['/usr/lib/cni']\n"},
			conf:  usualConf, bin: usualBin, decoy: debianBin, found: "containerd with",
		},
		"nerdctl with settings": {
			files: map[string]string{"/etc/nerdctl/nerdctl.toml": "cni_path = '/run/bin'\ncni_netconfpath = '/run/net.d'\n"},
			conf:  "/run/net.d", bin: "/run/bin", decoy: usualBin, found: "nerdctl",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bare(t, func(n node) {
				for path, text := range c.files {
					n.WriteFile(path, text, 0o755)
				}
				n.plugins(strings.Fields(c.bin + " " + c.decoy)...)
				n.network(c.conf)
				testbed.Equal(n.Node, "findings before", n.findings(), "not-installed")

				n.Contains(n.Command("install").OK().Stdout, "found "+c.found, "conflists in "+c.conf+", plugins in "+c.bin+"\n")
				testbed.Equal(n.Node, "copies", n.copies(), c.bin)
				testbed.Equal(n.Node, "findings after", n.findings(), "")
				n.mapsThroughShim(c.conf, c.bin)

				n.Command("uninstall", "--purge").OK()
				n.holds(c.conf+"/10-pods.conflist", stock)
				testbed.Equal(n.Node, "copies after the purge", n.copies(), "")
			})
		})
	}
}

func TestARunningContainerdNamesItsSettings(t *testing.T) {
	bare(t, func(n node) {
		n.WriteFile("/run/k0s.toml", criSettings("cri", `bin_dir = "/run/bin"; conf_dir = "/run/net.d"`), 0o644)
		n.WriteFile("/run/containerd", "#!/bin/sh\nsleep 1000\n", 0o755)
		defer n.Spawn([]string{"/run/containerd", "--config=/run/k0s.toml"}).Kill()
		n.plugins("/run/bin", usualBin)
		n.network("/run/net.d")
		n.Command("install").OK()
		n.mapsThroughShim("/run/net.d", "/run/bin")
	})
}

func TestRootlessPodmanHasItsOwnConflists(t *testing.T) {
	bare(t, func(n node) {
		const conf = "/run/home/.config/cni/net.d"
		n.WriteFile("/run/home/.config/containers/containers.conf", "[network]\ncni_plugin_dirs = ['/run/bin']\n", 0o644)
		n.plugins("/run/bin", usualBin)
		n.network(conf)
		n.network(usualConf)
		n.Exec([]string{testbed.Shim, "install"}, testbed.Env("HOME", "/run/home"), testbed.Env("_CONTAINERS_ROOTLESS_UID", "1000")).OK()
		n.holds(usualConf+"/10-pods.conflist", stock)
		n.mapsThroughShim(conf, "/run/bin")
	})
}

func TestInstallListsTheChoicesAndEachOfThemWorks(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ conf, bin string }{
		"two folders of plugins": {usualConf, debianBin},
		"two runtimes":           {k3sConf, k3sBin},
	} {
		t.Run(name, func(t *testing.T) {
			bare(t, func(n node) {
				n.plugins(usualBin, c.bin)
				n.network(usualConf)
				n.network(c.conf)
				choice := "--conf-dir " + c.conf + " --bin-dir " + c.bin

				refused := n.Command("install")
				testbed.Equal(n.Node, "exit", refused.Exit, 1)
				n.Contains(refused.Stderr, "`"+choice+"`", "`--conf-dir "+usualConf+" --bin-dir "+usualBin+"`")
				testbed.Equal(n.Node, "copies", n.copies(), "")
				n.Contains(n.findings(), "unknown-layout")
				n.Command("repair").OK()

				n.Command(strings.Fields("install " + choice)...).OK()
				n.mapsThroughShim(c.conf, c.bin)
				// The choice holds from then on.
				n.Lacks(n.findings(), "unknown-layout")
				n.Lacks(n.Command("install").OK().Stdout, "copied", "edited")
				n.Command("uninstall", "--purge").OK()
				testbed.Equal(n.Node, "copies after the purge", n.copies(), "")
			})
		})
	}
}

func TestRuntimesThatShareConflistsAllFindThePlugin(t *testing.T) {
	bare(t, func(n node) {
		n.program("containerd")
		n.WriteFile(containersConf, "[network]\ncni_plugin_dirs = ['/usr/lib/cni']\n", 0o644)
		n.plugins(usualBin, debianBin)
		n.network(usualConf)
		n.Contains(n.Command("install", "--bin-dir", usualBin).Stderr, "nothing was changed", "podman looks for plugins in "+debianBin)

		n.Command("install").OK()
		n.mapsThroughShim(usualConf, usualBin)
		n.mapsThroughShim(usualConf, debianBin)
		n.Must(os.Remove(debianBin + "/portmap-shim"))
		testbed.Equal(n.Node, "findings", n.findings(), "plugin-missing")

		n.Lacks(n.Command("uninstall", "--purge").OK().Stdout, "kept")
		n.holds(usualConf+"/10-pods.conflist", stock)
		testbed.Equal(n.Node, "copies", n.copies(), "")
	})
}

func TestAsPortmapTakesTheNameWhereEachNetworksRuntimeFindsIt(t *testing.T) {
	bare(t, func(n node) {
		n.program("containerd")
		n.program("podman")
		n.plugins(usualBin, debianBin)
		n.network(usualConf)
		n.Command("install", "--as-portmap").OK()
		testbed.Equal(n.Node, "copies while podman has no network", n.copies(), usualBin)
		testbed.Equal(n.Node, "findings", n.findings(), "")

		n.WriteFile(usualConf+"/87-podman.conflist", named("podman", stock), 0o644)
		testbed.Equal(n.Node, "findings with podman's network", n.findings(), "not-installed")
		n.Command("install", "--as-portmap").OK()
		testbed.Equal(n.Node, "findings after another install", n.findings(), "")
		n.mapsThroughShim(usualConf, debianBin, usualBin)

		n.Command("uninstall", "--purge").OK()
		n.isRunnableStock(debianBin + "/portmap")
		n.isRunnableStock(usualBin + "/portmap")
	})
}

func TestAnInstallIntoTheWrongFolderIsRefusedOrPutRight(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(debianBin)
		n.network(usualConf)
		n.Contains(n.Command("install", "--bin-dir", usualBin).Stderr, "nothing was changed", debianBin, "--force")
		n.holds(usualConf+"/10-pods.conflist", stock)

		n.Command("install", "--bin-dir", usualBin, "--force").OK()
		testbed.Equal(n.Node, "findings", n.findings(), "plugin-missing")
		n.Command("install").OK()
		n.mapsThroughShim(usualConf, debianBin)

		n.Command("uninstall", "--purge").OK()
		n.holds(usualConf+"/10-pods.conflist", stock)
		testbed.Equal(n.Node, "copies", n.copies(), "")
	})
}

func TestLinkedFoldersCountOnce(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(debianBin)
		n.network(k3sConf)
		n.Sh("mkdir -p /opt/cni /etc/cni " + filepath.Dir(k3sBin) + "; ln -s " + debianBin + " " + usualBin + "; ln -s " + debianBin + " " + k3sBin + "; ln -s " + k3sConf + " " + usualConf)
		testbed.Equal(n.Node, "edits", strings.Count(n.Command("install").OK().Stdout, "edited"), 1)
		n.mapsThroughShim(k3sConf, k3sBin)
	})
}

func TestFoldersThatWereGivenOnceAreFoundAgain(t *testing.T) {
	bare(t, func(n node) {
		n.plugins("/run/bin")
		n.network("/run/net.d")
		n.Command("install", "--bin-dir", "/run/bin", "--conf-dir", "/run/net.d").OK()

		next := n.nextRelease()
		n.Contains(n.Exec([]string{next, "doctor"}).Stdout, "outdated")
		n.Exec([]string{next, "install", "--binaries-only"}).OK()
		n.isCopyOf("/run/bin/portmap-shim", next)

		n.Command("uninstall", "--purge").OK()
		n.holds("/run/net.d/10-pods.conflist", stock)
		testbed.Equal(n.Node, "what is left", n.Sh("find /var/lib /opt -type f"), "")
	})
}

func TestSettingsThatCannotBeReadStopOnlyTheSearch(t *testing.T) {
	bare(t, func(n node) {
		n.WriteFile(containerdTOML, "version = 2\n[plugins\n", 0o644)
		n.plugins(usualBin)
		n.network(usualConf)
		n.Contains(n.Command("install").Stderr, containerdTOML+": line 2", "--bin-dir")
		n.holds(usualConf+"/10-pods.conflist", stock)
		n.Command("install", "--bin-dir", usualBin, "--conf-dir", usualConf).OK()
		n.Command("uninstall").OK()
	})
}
