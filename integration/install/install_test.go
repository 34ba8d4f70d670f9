package install_test

import (
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestPodsKeepTheirPortsFromStockToShimAndBack(t *testing.T) {
	testbed.Each(t, func(bed *testbed.Node) {
		n := node{bed.DeployStock()}
		if n.Store == testbed.Nftables {
			n.edit(`"type": "portmap",`, `"type": "portmap", "backend": "nftables",`)
		}
		before, text := n.Tree(), n.Text(conflist)
		older := n.Launch("older", 8080)

		n.Contains(n.must("install"), "copied "+shim, "copied "+wrapper, "saved "+portmap)
		n.holds(conflist, text)
		n.expectOurs(binDir, allNames)
		newer := n.Launch("newer", 8081)
		n.Client.Expect(testbed.TCP(8080), "older")
		n.Retire(older, 8080)

		n.Lacks(n.must("uninstall"), "could not")
		n.expectOurs(binDir, "")
		n.holds(conflist, text)
		n.Client.Expect(testbed.TCP(8081), "newer")
		n.Retire(newer, 8081)
		n.Lacks(n.Rules(), "8080", "8081")

		n.must("uninstall --purge")
		n.ExpectTree("after the purge", before)
	})
}

func TestSecondInstallChangesNothing(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		const inodes = `find /opt/cni -type f -printf '%i %T@ %p\n' | sort`
		before := n.Sh(inodes)
		testbed.Equal(n.Node, "output", n.must("install"), "Nothing needs to change.\n")
		testbed.Equal(n.Node, "files", n.Sh(inodes), before)
	})
}

func TestFlagsSayWhatTheNodeIs(t *testing.T) {
	run(t, func(n node) {
		for _, step := range [][2]string{
			{"--binaries-only", ""}, {"", allNames}, {"--wrap firewall", "firewall portmap"}, {"--binaries-only", "firewall portmap"},
			{"--wrap=", "portmap"}, {"--as-portmap=false --wrap ptp", "ptp"}, {"--as-portmap=false --wrap=", ""},
		} {
			n.must("install " + step[0])
			n.expectOurs(binDir, step[1])
			n.holds(conflist, stock)
		}
		testbed.Equal(n.Node, "what is saved", n.Sh("ls -A "+binDir+"/portmap-shim.d"), "journal.json\n")
	})
}

func TestJSONListsTheSameActionsAsADryRun(t *testing.T) {
	run(t, func(n node) {
		for _, step := range [][2]string{
			{"install --wrap=", "copy " + wrapper + "; copy " + shim + "; save " + portmap + "; copy " + portmap},
			{"install --as-portmap=false --wrap bridge", "save " + bridge + "; copy " + bridge + "; restore " + portmap},
			{"uninstall --purge", "restore " + bridge + "; remove " + wrapper + "; remove " + shim + "; remove " + shim + ".d"},
		} {
			before := n.Tree()
			planned := testbed.Decode[report](n.Node, n.must(step[0]+" --json --dry-run"))
			n.ExpectTree("after a dry run", before)
			done := testbed.Decode[report](n.Node, n.must(step[0]+" --json"))
			testbed.Equal(n.Node, "dryRun", [2]bool{planned.DryRun, done.DryRun}, [2]bool{true, false})
			testbed.Equal(n.Node, "planned", planned.summary(), step[1])
			testbed.Equal(n.Node, "done", done.summary(), step[1])
		}
	})
}

func TestInstallRefusesOnlyWhereStockDoesBetter(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		withKeys := func(version, keys string) {
			text := strings.Replace(named("second", stock), `"portmap",`, `"portmap", `+keys+`,`, 1)
			n.WriteFile(second, strings.Replace(text, "1.0.0", version, 1), 0o644)
		}
		refused := n.try("install --json", testbed.Without("net_admin"))
		testbed.Equal(n.Node, "exit", refused.Exit, 1)
		n.Contains(testbed.Decode[report](n.Node, refused.Stdout).Error.Error(), "permission-denied: nothing was changed", "CAP_NET_ADMIN")
		n.fails(1, "install --bin-dir "+conflist, "not a directory", "--bin-dir")

		withKeys("1.0.0", `"logLevel": "loud"`)
		n.fails(1, "install", second+" would stop working", "logLevel")
		n.must("install --dry-run --force")
		n.must("install --dry-run --as-portmap=false")

		// Stock fails in these networks too.
		for _, keys := range []string{`"markMasqBit": 32`, `"externalSetMarkChain": "KUBE-MARK-MASQ"`} {
			withKeys("1.0.0", keys)
			n.must("install --dry-run")
		}
		n.Install(testbed.Broken)
		withKeys("1.0.0", `"backend": "iptables"`)
		n.must("install --dry-run")

		// Our STATUS would keep even pods without ports from starting.
		withKeys("1.1.0", `"backend": "iptables"`)
		n.fails(1, "install", second, testbed.BrokenLibrary)
		n.Must(os.Remove(second))
		n.ExpectTree("after the refusals", before)
	})
}

func TestNoNameGoesToABinaryThatCannotRun(t *testing.T) {
	run(t, func(n node) {
		n.Sh(`mkdir /run/lone; cp ` + testbed.Shim + ` /run/lone`)
		lone := n.Exec(words("/run/lone/portmap-shim", "install"))
		testbed.Equal(n.Node, "exit", lone.Exit, 1)
		n.Contains(lone.Stderr, "put iptables-shim beside /run/lone/portmap-shim")

		n.Sh(`mkdir /run/noexec /run/full; mount -t tmpfs -o noexec none /run/noexec; mount -t tmpfs -o size=1m none /run/full
			ln -s ` + testbed.StockPortmap + ` /run/noexec; ln -s ` + testbed.StockPortmap + ` /run/full`)
		n.fails(1, "install --bin-dir /run/noexec", "could not copy", "noexec")
		n.fails(1, "install --bin-dir /run/full", "could not copy", "no space left")
		testbed.Equal(n.Node, "binaries", n.Sh("find /run/noexec /run/full -maxdepth 1 -type f"), "")
		n.holds(conflist, stock)
	})
}

func TestUpgradeReplacesBinariesThatAreRunning(t *testing.T) {
	run(t, func(n node) {
		n.must("install --as-portmap")
		waiting := n.Spawn([]string{"sh", "-c", "sleep 1000 | CNI_COMMAND=ADD " + bridge})
		defer waiting.Kill()

		next := n.nextRelease()
		n.Exec(words(next, "install --binaries-only")).OK()
		n.isCopyOf(shim, next)
		n.isCopyOf(portmap, next)
		n.isCopyOf(wrapper, "/run/next/iptables-shim")
		n.isCopyOf(bridge, "/run/next/iptables-shim")
		n.isCopyOf(savedStock, testbed.StockPortmap)
		n.holds(conflist, stock)
		n.ForwardsThroughShim()
	})
}

func TestInstallRunsFromTheFolderOfPlugins(t *testing.T) {
	run(t, func(n node) {
		n.must("install --as-portmap")
		next := n.nextRelease()
		n.Sh("cp /run/next/*-shim " + binDir)

		n.Exec(words(shim, "install")).OK()
		n.isCopyOf(shim, next)
		n.isCopyOf(portmap, next)
		n.ForwardsThroughShim()
		n.Exec(words(portmap, "uninstall --purge")).OK()
		n.isCopyOf(portmap, testbed.StockPortmap)
	})
}

func TestInstallFromAContainerThatHasOnlyTheBinaries(t *testing.T) {
	run(t, func(n node) {
		// The link is absolute, so it leads to the file only from the host's root.
		n.Sh(`mv ` + conflist + ` /opt/cni/source; ln -s /opt/cni/source ` + conflist + `
			mkdir -p /run/image/{host,proc}; cp ` + testbed.ProductDir + `/*-shim /run/image`)
		before := n.Tree()
		// Folder by folder, because in a user namespace / itself does not belong to root.
		container := testbed.Via("unshare", "--mount", "sh", "-ec",
			`mount --rbind /proc /run/image/proc
			for dir in /*/; do mkdir -p /run/image/host$dir; mount --rbind $dir /run/image/host$dir; done
			exec unshare --root /run/image "$@"`, "container")

		n.Exec(words("/portmap-shim", "install --host-root /host --wrap firewall --as-portmap"), container).OK()
		n.isCopyOf(portmap, testbed.Shim)
		n.expectOurs(binDir, "firewall portmap")
		n.ForwardsThroughShim()

		n.Exec(words("/portmap-shim", "uninstall --host-root /host --purge"), container).OK()
		n.ExpectTree("after the purge", before)
	})
}

func TestWrappedPluginsWorkAndKeepTheirCapabilities(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.ForwardsThroughShim()

		pod := n.BarePod("fixed")
		added := n.Exec([]string{testbed.Cnitool, "add", testbed.Network, pod.Netns},
			testbed.Env("CNI_PATH", binDir), testbed.Env("NETCONFPATH", confDir), testbed.Env("CAP_ARGS", `{"ips": ["10.99.0.77/24"]}`))
		n.Contains(added.OK().Stdout, "10.99.0.77")

		n.must("uninstall")
		n.holds(conflist, stock)
	})
}

func TestWrappedStockPortmapStaysStock(t *testing.T) {
	run(t, func(n node) {
		n.must("install --wrap portmap")
		n.isCopyOf(portmap, testbed.Wrapper)
		n.Launch("a", 8080)
		n.Client.Expect(testbed.TCP(8080), "a")
		n.Lacks(n.Rules(), "portmap-shim")
		n.Lacks(n.try("doctor").Stdout, "not-installed")
	})
}

func TestWrapSaysWhichTypesItCannotFind(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		n.fails(1, "install --wrap firewall,brigde", "nothing was changed", `"brigde"`)
		n.fails(2, "install --wrap iptables-shim", "other plugins")
		n.fails(2, "install --wrap ../bridge", "other plugins")
		n.fails(2, "install --wrap bridge,", "other plugins")
		n.fails(2, "install --wrap bridge --binaries-only", "binaries-only")
		n.fails(2, "install bridge", "--help")
		n.ExpectTree("after the refusals", before)
	})
}

func TestInstallOnANodeThatHasNoPluginsYet(t *testing.T) {
	run(t, func(n node) {
		n.Sh("rm -r " + testbed.DeployedRoot)
		n.must("install")
		n.expectOurs(binDir, "portmap")
		n.must("uninstall --purge")
		testbed.Equal(n.Node, "plugins", n.Sh("ls -A "+binDir), "")
	})
}

func TestStrayFilesAreLeftAsTheyAreAndStopNothing(t *testing.T) {
	run(t, func(n node) {
		n.Sh("mkfifo " + confDir + "/01.conf; ln -s nowhere " + confDir + "/02.conf")
		n.WriteFile(confDir+"/03.conflist", "\ufeff{ half", 0o644)
		before := n.Tree()
		n.must("install")
		n.expectOurs(binDir, allNames)
		n.must("uninstall --as-portmap --wrap bridge --binaries-only --purge")
		n.ExpectTree("after the purge", before)
	})
}

func TestVersionFlagPrintsWhatTheCommandDoes(t *testing.T) {
	run(t, func(n node) {
		testbed.Equal(n.Node, "--version", n.Command("--version").OK().Stdout, n.Command("version").OK().Stdout)
	})
}
