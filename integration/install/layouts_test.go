package install_test

import (
	"encoding/json"
	"fmt"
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
		n.Sh("mkdir -p " + dir + "; ln -s " + testbed.PeerDir + "/{bridge,firewall,host-local,portmap,ptp} " + dir)
	}
}

func (n node) network(dir string) { n.WriteFile(dir+"/10-pods.conflist", stock, 0o644) }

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
		// files are the runtime's settings; idle is a folder of plugins that it does not search.
		// process is its command line.
		process                string
		files                  map[string]string
		conf, bin, idle, found string
	}{
		"Debian's plugins alone": {conf: usualConf, bin: debianBin},
		"containerd with no settings": {
			process: "containerd", conf: usualConf, bin: usualBin, idle: debianBin, found: "containerd",
		},
		"containerd 1": {
			files: map[string]string{containerdTOML: "version = 2\n" + criSettings(v2, `bin_dir = "/run/bin"; conf_dir = "/run/net.d/"`)},
			conf:  "/run/net.d", bin: "/run/bin", idle: usualBin, found: "containerd",
		},
		"containerd 2 with imports": {
			files: map[string]string{
				containerdTOML:                  "version = 3\nimports = ['more/*.toml', 'config.toml']\n" + criSettings(v3, `bin_dir = '/opt/cni/bin'`),
				"/etc/containerd/more/cni.toml": criSettings(v3, `bin_dir = ''; bin_dirs = ['/run/bin-empty', '/run/bin']`),
			},
			conf: usualConf, bin: "/run/bin", idle: usualBin, found: "containerd",
		},
		"k3s beside Docker": {
			files: map[string]string{containerdTOML: `disabled_plugins = ["cri"]`}, conf: k3sConf, bin: k3sBin, idle: usualBin, found: "k3s",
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
			files: map[string]string{k3sData + "/agent/etc/containerd/config.toml": "version = 3\n"}, conf: usualConf, bin: usualBin, idle: k3sBin, found: "k3s",
		},
		"RKE2": {
			files: map[string]string{"/var/lib/rancher/rke2/agent/etc/containerd/config.toml": "version = 3\n"}, conf: usualConf, bin: usualBin, idle: debianBin, found: "rke2",
		},
		"containerd with settings on its command line": {
			process: "containerd --config=/run/k0s.toml", files: map[string]string{"/run/k0s.toml": criSettings("cri", `bin_dir = "/run/bin"; conf_dir = "/run/net.d"`)},
			conf: "/run/net.d", bin: "/run/bin", idle: usualBin, found: "containerd",
		},
		"containerd with a drop-in that it does not import": {
			files: map[string]string{containerdTOML: "version = 2\n[broken", "/etc/containerd/conf.d/cni.toml": criSettings(v2, `bin_dir = "/usr/lib/cni"`)},
			conf:  usualConf, bin: usualBin, idle: debianBin, found: "containerd",
		},
		"a runtime class with its own conflists": {
			files: map[string]string{containerdTOML: "\ufeff[plugins.cri.containerd.runtimes.vm]\nCNI_conf_dir='/run/net.d' # not '/run/other'"},
			conf:  "/run/net.d", bin: usualBin, found: "containerd",
		},
		"cri-dockerd with flags": {
			process: "cri-dockerd --cni-bin-dir /run/bin-empty,/run/bin --cni-conf-dir=/run/net.d", conf: "/run/net.d", bin: "/run/bin", idle: debianBin, found: "cri-dockerd",
		},
		"cri-dockerd before its unit starts": {
			files: map[string]string{"/etc/systemd/system/cri-docker.service.d/10.conf": "[Service]\nEnvironment=\"ARGS=--cni-bin-dir=/run/bin -v\"\n"},
			conf:  usualConf, bin: "/run/bin", idle: usualBin, found: "cri-dockerd",
		},
		"CRI-O": {
			files: map[string]string{"/etc/crio/crio.conf.d/10.conf": "[crio.network]\nnetwork_dir = \"/run/net.d/\"\nplugin_dirs = [\n\t\"/run/bin-empty\",\n\t# \"/mnt\",\n\t\"/run/bin\",\n]\n"},
			conf:  "/run/net.d", bin: "/run/bin", idle: debianBin, found: "crio",
		},
		"Nomad": {
			process: "nomad agent -config /run/nomad.d", files: map[string]string{"/run/nomad.d/client.json": `{"client":{"cni_path":"/run/bin-empty:/run/bin"}}`},
			conf: usualConf, bin: "/run/bin", found: "nomad",
		},
		"podman with settings": {
			files: map[string]string{
				containersConf:                "[network]\ncni_plugin_dirs = ['/run/bin']\nnetwork_config_dir = '/run/net.d'\n",
				containersConf + ".d/10.conf": "[network]\ncni_plugin_dirs = ['/run/bin-empty', {append = true}]\n",
			},
			conf: "/run/net.d", bin: "/run/bin", idle: debianBin, found: "podman",
		},
		"containerd beside podman on netavark": {
			files: map[string]string{containerdTOML: "", containersConf: "[network]\nnetwork_backend = 'netavark'\ncni_plugin_dirs = ['/usr/lib/cni']\n"},
			conf:  usualConf, bin: usualBin, idle: debianBin, found: "containerd and podman",
		},
		"nerdctl with settings": {
			files: map[string]string{"/etc/nerdctl/nerdctl.toml": "cni_path = '/run/bin'\ncni_netconfpath = '/run/net.d'\n"},
			conf:  "/run/net.d", bin: "/run/bin", idle: usualBin, found: "nerdctl",
		},
	} {
		t.Run(name, func(t *testing.T) {
			bare(t, func(n node) {
				for path, text := range c.files {
					n.WriteFile(path, text, 0o755)
				}
				n.plugins(strings.Fields(c.bin + " " + c.idle)...)
				n.network(c.conf)
				if words := strings.Fields(c.process); len(words) > 0 {
					n.WriteFile("/run/"+words[0], "#!/bin/sh\ntouch /run/started; sleep 1000\n", 0o755)
					defer n.Spawn(append([]string{"/run/" + words[0]}, words[1:]...)).Kill()
					n.Sh("until [ -e /run/started ]; do sleep 0.01; done")
				}
				testbed.Equal(n.Node, "findings before", n.findings(), "not-installed")

				n.Contains(n.Command("install").OK().Stdout, "found "+c.found, "conflists in "+c.conf+", plugins in ")
				for _, dir := range strings.Fields(c.bin + " " + c.idle) {
					n.expectOurs(dir, allNames)
				}
				testbed.Equal(n.Node, "findings after", n.findings(), "")
				n.mapsThroughShim(c.conf, c.bin)

				n.Command("uninstall", "--purge").OK()
				n.holds(c.conf+"/10-pods.conflist", stock)
				testbed.Equal(n.Node, "copies after the purge", n.copies(), "")
			})
		})
	}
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

func TestAFolderOfLinksToAnotherFoldersPlugins(t *testing.T) {
	t.Parallel()
	for name, dirs := range map[string][2]string{"links first": {usualBin, debianBin}, "links last": {debianBin, usualBin}} {
		t.Run(name, func(t *testing.T) {
			bare(t, func(n node) {
				links, files := dirs[0], dirs[1]
				n.Sh("mkdir -p " + links + " " + files + "; cp " + testbed.PeerDir + "/{bridge,firewall,host-local,portmap} " + files + "; ln -s " + files + "/* " + links)
				n.network(usualConf)
				const list = "find " + usualBin + " " + debianBin + " ! -type d -printf '%p %s %l\n' | sort"
				before := n.Sh(list)

				n.Command("install").OK()
				n.Contains(n.Command("install").OK().Stdout, "Nothing needs to change")
				n.mapsThroughShim(usualConf, links)
				n.mapsThroughShim(usualConf, files)
				n.Command("uninstall", "--purge").OK()
				testbed.Equal(n.Node, "files", n.Sh(list), before)
			})
		})
	}
}

func TestAReadOnlyFolderStopsNothing(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(usualBin, debianBin)
		n.network(usualConf)
		n.Sh("mount --bind -o ro " + debianBin + " " + debianBin)
		n.Contains(n.Command("install").OK().Stdout, debianBin+": it is read-only")
		n.mapsThroughShim(usualConf, usualBin)
		testbed.Equal(n.Node, "findings", n.findings(), "")
		n.Command("uninstall", "--purge").OK()
	})
}

func TestEachRevisionOfASnapGetsItsOwnPluginsBack(t *testing.T) {
	bare(t, func(n node) {
		const snap = "/var/snap/microk8s/"
		n.Sh("mkdir -p /run/var; cd /var; cp -d run /run/var || true; for dir in lib log; do mount --mkdir --bind $dir /run/var/$dir; done; mount --rbind /run/var /var")
		settings := func(revision string) {
			n.WriteFile(snap+revision+"/args/containerd.toml", criSettings("cri", `bin_dir = "`+snap+revision+`/opt/cni/bin"`), 0o644)
		}
		settings("1")
		n.plugins(snap + "1/opt/cni/bin")
		n.network(usualConf)
		n.Command("install").OK()

		n.Sh("cp -a " + snap + "1 " + snap + "2; ln -s 2 " + snap + "current")
		settings("2")
		n.mapsThroughShim(usualConf, snap+"2/opt/cni/bin")
		n.Command("uninstall", "--purge").OK()
		n.expectOurs(snap+"1/opt/cni/bin", "")
		n.expectOurs(snap+"2/opt/cni/bin", "")
	})
}

func TestAWrongBinDirBreaksNothingAndIsFound(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(debianBin)
		n.network(usualConf)
		n.Command("install", "--bin-dir", usualBin).OK()
		n.expectOurs(debianBin, "")
		testbed.Equal(n.Node, "findings", n.findings(), "not-installed")
		n.Command("install").OK()
		n.mapsThroughShim(usualConf, debianBin)

		n.Command("uninstall", "--purge", "--force").OK()
		n.isRunnableStock(debianBin + "/portmap")
		testbed.Equal(n.Node, "copies", n.copies(), "")
	})
}

func TestPodsShowWhetherTheNodeIsProtected(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(usualBin, "/run/bin")
		n.network(usualConf)
		start := func(name, bin string) {
			n.Exec([]string{testbed.Cnitool, "add", testbed.Network, n.BarePod(name).Netns}, testbed.Env("CNI_PATH", bin),
				testbed.Env("CAP_ARGS", fmt.Sprintf(`{"portMappings": [{"hostPort": %d, "containerPort": 80, "protocol": "tcp"}]}`, 8000+len(name)))).OK()
		}
		start("a", usualBin)
		n.Command("install").OK()
		n.Lacks(n.findings(), "not-installed")

		start("bb", "/run/bin")
		n.Contains(n.findings(), "not-installed")
		n.ReloadFirewall()
		n.Command("repair").OK()
		n.Contains(n.findings(), "not-installed")
		start("ccc", usualBin)
		n.Lacks(n.findings(), "not-installed")

		start("dddd", "/run/bin")
		n.Command("install", "--bin-dir", "/run/bin").OK()
		n.Lacks(n.findings(), "not-installed")
	})
}

func TestLinkedFoldersCountOnce(t *testing.T) {
	bare(t, func(n node) {
		n.plugins(debianBin)
		n.network(k3sConf)
		n.Sh("mkdir -p /opt/cni /etc/cni " + filepath.Dir(k3sBin) + "; ln -s " + debianBin + " " + usualBin + "; ln -s " + debianBin + " " + k3sBin + "; ln -s " + k3sConf + " " + usualConf)
		testbed.Equal(n.Node, "names saved", strings.Count(n.Command("install").OK().Stdout, "saved"), 4)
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
