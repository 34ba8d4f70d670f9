package agent

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	binDir   = testbed.DeployedBinDir
	confDir  = testbed.DeployedConfDir
	conflist = testbed.DeployedConflist
)

var folders = []string{"--bin-dir", binDir, "--conf-dir", confDir}

func startOnDeployment(d testbed.Deployment, flags ...string) *testbed.Agent {
	d.Helper()
	return d.StartAgent(append(flags, folders...)...)
}

// isInstalled reports whether our plugins have their own names and stock's.
func isInstalled(n *testbed.Node) bool {
	return isShim(n, binDir+"/portmap") && isShim(n, binDir+"/portmap-shim") && n.TrySh("cmp "+binDir+"/bridge "+testbed.Wrapper).Exit == 0
}

func isShim(n *testbed.Node, path string) bool {
	return n.TrySh("[ -x "+path+" ]; cmp "+path+" "+testbed.Shim).Exit == 0
}

func TestReinstallsAfterEachLapse(t *testing.T) {
	t.Parallel()
	for name, lapses := range map[string][]string{
		"stock": {
			// A file cannot be written while it runs, as when the agent asks it for its versions.
			"until cat " + testbed.StockPortmap + " >" + binDir + "/portmap; do sleep 0.1; done",
			"cp " + testbed.PeerDir + "/bridge /opt/cni/new; mv /opt/cni/new " + binDir + "/bridge",
			"cp -a --remove-destination /opt/stock/bin/. " + binDir,
		},
		"binary": {
			"rm " + binDir + "/portmap-shim",
			"rm " + binDir + "/portmap-shim",
			"cp --remove-destination /bin/true " + binDir + "/portmap-shim",
			"chmod -x " + binDir + "/portmap-shim",
			"mv " + binDir + " /opt/cni/old; cp -aT /opt/stock/bin " + binDir,
		},
		"folder above": {
			"cp -a /opt/stock /opt/new; mv /opt/cni /opt/old; mv -T /opt/new /opt/cni || cp -a /opt/new/. /opt/cni",
			"rm " + binDir + "/portmap-shim",
		},
		"links": {
			"cp -a /opt/stock/bin /opt/one; mv " + binDir + " /opt/old; ln -s ../one " + binDir,
			"cp -a /opt/stock/bin /opt/two; ln -s /opt/two /opt/cni/new; mv -T /opt/cni/new " + binDir,
		},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(n *testbed.Node) {
				d := n.DeployStock()
				n.Sh("cp -a /opt/cni /opt/stock")
				a := startOnDeployment(d, "--install").AwaitReady()
				for _, lapse := range lapses {
					n.Sh(lapse)
					a.Await("the install after: "+lapse, func() bool { return isInstalled(n) })
				}
				d.ForwardsThroughShim()
			})
		})
	}
}

func TestFlagsOfALaterAgentReplaceThoseOfAnEarlierOne(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		startOnDeployment(d, "--install").AwaitReady().Stop().OK()
		a := startOnDeployment(d, "--install", "--wrap=").AwaitReady()
		n.Sh("cmp " + testbed.PeerDir + "/bridge " + binDir + "/bridge")
		a.Stop().OK()
		startOnDeployment(d, "--install").AwaitReady()
		testbed.Equal(n, "installed", isInstalled(n), true)
		testbed.Equal(n, "the conflist", d.Text(conflist), testbed.StockConflist)
	})
}

func TestIsReadyBesideAPluginThatCannotBeWrapped(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("mv " + binDir + "/ptp " + binDir + "/ptp.real")
		n.WriteFile(binDir+"/ptp", "#!/bin/sh\nexec \"$0.real\"\n", 0o755)
		n.Contains(startOnDeployment(d, "--install").AwaitReady().Log(), "it stays unwrapped")
	})
}

func TestPodsShowWhetherANodeWithNoConflistIsProtected(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("cp -a " + binDir + " /opt/unknown")
		a := n.StartAgent("--install")
		a.Await("the install", func() bool { return isInstalled(n) })
		testbed.Equal(n, "ready with no evidence", a.Probe("/readyz"), false)
		d.Launch("ours", 8080)
		a.AwaitReady().AwaitMetric(1, "installed")

		n.Exec([]string{testbed.Cnitool, "add", testbed.Network, n.BarePod("stocks").Netns}, testbed.Env("CNI_PATH", "/opt/unknown"),
			testbed.Env("NETCONFPATH", confDir), testbed.Env("CAP_ARGS", `{"portMappings": [{"hostPort": 8081, "containerPort": 80, "protocol": "tcp"}]}`)).OK()
		a.AwaitMetric(0, "installed")
		a.Await("the agent to say why", func() bool {
			_, reason := a.Request(http.MethodGet, "/readyz")
			return strings.Contains(reason, "stock portmap maps the ports of container")
		})
	})
}

func TestNewNodeIsReadyOnceItsConflistArrives(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("rm -r " + confDir)
		a := startOnDeployment(d, "--install")
		a.AwaitMetric(1, "findings", `code="no-conflist"`)
		status, reason := a.Request(http.MethodGet, "/readyz")
		testbed.Equal(n, "/readyz", status, http.StatusServiceUnavailable)
		n.Contains(reason, "install")
		testbed.Equal(n, "installed", a.Metric("installed"), 0)

		n.WriteFile(conflist, testbed.StockConflist, 0o644)
		a.AwaitReady().AwaitMetric(1, "installed")
		a.AwaitMetric(0, "findings", `code="no-conflist"`)
		d.ForwardsThroughShim()
	})
}

func TestAStrayFileIsAFinding(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WriteFile(confDir+"/99-stray.conf", "{ half", 0o644)
		a := startOnDeployment(d, "--install").AwaitReady()
		a.AwaitMetric(1, "findings", `code="unreadable-conflist"`)
		testbed.Equal(n, "installed", a.Metric("installed"), 1)
		testbed.Equal(n, "the names are ours", isInstalled(n), true)

		n.Sh("rm " + confDir + "/99-stray.conf")
		a.AwaitMetric(0, "findings", `code="unreadable-conflist"`)
	})
}

func TestWithoutInstallItOnlyReports(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		before := d.Tree()
		a := startOnDeployment(d).AwaitReady()
		testbed.Equal(n, "installed", a.Metric("installed"), 0)
		d.ExpectTree("without --install", before)
		n.Command(append([]string{"install"}, folders...)...).OK()
		a.AwaitMetric(1, "installed")
	})
}

func TestAnotherProgramUnderOurNameIsNotAnInstall(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Command(append([]string{"install"}, folders...)...).OK()
		n.Sh("cp --remove-destination " + testbed.StockPortmap + " " + binDir + "/portmap")
		a := startOnDeployment(d).AwaitReady()
		testbed.Equal(n, "installed", a.Metric("installed"), 0)

		// Another release protects the node too.
		n.Sh("cp " + testbed.Shim + " /opt/other; echo older >>/opt/other; mv /opt/other " + binDir + "/portmap")
		a.AwaitMetric(1, "installed")
	})
}

func TestIsNotReadyWhileTheRuntimeTakesStockFromAnotherFolder(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WritableSystem()
		n.Sh("cp -a " + binDir + " /opt/plugins")
		n.WriteFile("/etc/containerd/config.toml", "[plugins.cri.cni]\nbin_dir = '/opt/plugins'\nconf_dir = '"+confDir+"'\n", 0o644)
		a := startOnDeployment(d, "--install")
		a.Await("the complaint", func() bool { return strings.Contains(a.Log(), "/opt/plugins/portmap") })
		testbed.Equal(n, "ready", a.Probe("/readyz"), false)
		testbed.Equal(n, "installed", a.Metric("installed"), 0)
		a.Stop().OK()

		n.StartAgent("--install").AwaitReady().AwaitMetric(1, "installed")
	})
}

func TestWithNoFlagsItFindsTheFoldersOfAnEarlierInstall(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("mv " + binDir + " /opt/plugins")
		n.Command("install", "--as-portmap", "--bin-dir", "/opt/plugins", "--conf-dir", confDir).OK()
		a := n.StartAgent("--install").AwaitReady()
		n.Sh("cp --remove-destination " + testbed.StockPortmap + " /opt/plugins/portmap")
		a.Await("the name", func() bool { return isShim(n, "/opt/plugins/portmap") })
		testbed.Equal(n, "the conflist", d.Text(conflist), testbed.StockConflist)
	})
}

func TestItsOwnInstallDoesNotStartAnother(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := startOnDeployment(n.DeployStock(), "--install").AwaitReady()
		const changes = "find /opt/cni -printf '%p %i %C@\n'"
		before := n.Sh(changes)
		awaitRest(a)
		testbed.Equal(n, "the files", n.Sh(changes), before)
	})
}

func TestBacksOffFromAProgramThatKeepsPuttingStockBack(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("cp " + testbed.StockPortmap + " /opt/stock")
		a := startOnDeployment(d, "--install").AwaitReady()
		fighter := n.Spawn([]string{"sh", "-c", `while sleep 0.05; do cmp -s /opt/stock "$0" || { cp /opt/stock /opt/new; mv /opt/new "$0"; }; done`, binDir + "/portmap"})
		a.AwaitMetric(1, "backing_off", `work="install"`)
		a.Await("the log to say so", func() bool { return strings.Contains(a.Log(), "backing off") })
		edits := func() int { return strings.Count(a.Log(), "action=copy") }
		before, began := edits(), time.Now()
		time.Sleep(3 * time.Second)
		if more := edits() - before; float64(more) > time.Since(began).Seconds() {
			n.Errorf("%d more edits in %s", more, time.Since(began))
		}

		fighter.Kill()
		a.Await("the install", func() bool { return isInstalled(n) })
		a.AwaitMetric(0, "backing_off")
	})
}

func TestUninstallOverridesTheFlagsOfInstall(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WriteFile(confDir+"/99-stray.conf", "{ half", 0o644)
		flags := []string{"--install", "--as-portmap", "--wrap", "firewall"}
		a := startOnDeployment(d, flags...).AwaitReady()
		d.Launch("a", 8080)
		a.Stop().OK()

		a = startOnDeployment(d, append(flags, "--uninstall")...).AwaitReady()
		n.Sh("cmp " + testbed.StockPortmap + " " + binDir + "/portmap")
		testbed.Equal(n, "the conflist", d.Text(conflist), testbed.StockConflist)
		testbed.Equal(n, "installed", a.Metric("installed"), 0)
		n.Client.Expect(webPort, "a")
	})
}

// inPod runs the agent as the DaemonSet does. It sees the node's files only below /host, and may write just some.
func inPod(n *testbed.Node) *testbed.Agent {
	n.Sh("mkdir -p /run/host " + testbed.DataDir + " /run/portmap-shim /var/log/portmap-shim")
	a := n.SpawnAgent(append([]string{"--every=1h", "--install", "--host-root=/run/host"}, folders...), testbed.Via(
		"unshare", "--mount", "sh", "-ec", `mount --rbind / /run/host; mount --bind /opt/cni /run/host/opt/cni
			mount -o remount,bind,ro /run/host/opt; mount -t tmpfs none /opt; mount -t tmpfs none /usr/sbin
			exec /run/host/usr/bin/setpriv --bounding-set -all,+sys_chroot,+net_admin,+net_raw --inh-caps -all "$@"`, "pod"))
	return a.AwaitReady()
}

func TestWorksFromAContainerWithFewPrivileges(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Add(n.Pod("a"), web)
		a := inPod(n)
		n.Sh("cp --remove-destination " + testbed.StockPortmap + " " + binDir)
		a.Await("the install", func() bool { return isInstalled(n) })
		d.ForwardsThroughShim()
		a.AwaitMetric(2, "operations_total", `verb="ADD"`) // of firewall and portmap

		n.ReloadFirewall()
		a.AwaitAnswer(webPort, "a:80")
	})
}

func TestEndsWhenItsWritableMountIsLost(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock()
		n.Sh("cp -a /opt/cni /opt/stock")
		a := inPod(n)
		n.Sh("mv /opt/cni /opt/old; mv /opt/stock /opt/cni")
		a.Await("the agent to end", func() bool { return strings.Contains(a.Log(), "a restart mounts it anew") })
		testbed.Equal(n, "exit status", a.Wait().Exit, 1)
	})
}

func TestAFailingInstallIsRetriedAtItsOwnPace(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Sh("mount --bind " + binDir + " " + binDir + "; mount -o remount,bind,noexec " + binDir)
		a := startOnDeployment(d, "--install")
		a.Await("the complaint", func() bool { return strings.Contains(a.Log(), "noexec") })
		// Each try makes and removes a draft in the folder that the agent watches.
		a.Await("a pause between tries", func() bool {
			before := n.Sh("stat --format %y " + binDir)
			time.Sleep(2500 * time.Millisecond)
			return n.Sh("stat --format %y "+binDir) == before
		})
		testbed.Equal(n, "ready", a.Probe("/readyz"), false)
		testbed.Equal(n, "complaints", strings.Count(a.Log(), "noexec"), 1)

		n.Sh("mount -o remount,bind,exec " + binDir)
		a.AwaitReady()
	})
}
