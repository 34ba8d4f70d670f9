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
			n.edit(conflist, `"type": "portmap",`, `"type": "portmap", "backend": "nftables",`)
		}
		before, text := n.Tree(), n.Text(conflist)
		older := n.Launch("older", 8080)

		n.Contains(n.must("install"), "copied "+shim, "copied "+wrapper, "edited "+conflist)
		n.holds(conflist, retyped(text))
		newer := n.Launch("newer", 8081)
		n.Client.Expect(testbed.TCP(8080), "older")
		n.Retire(older, 8080)

		n.Lacks(n.must("uninstall"), "could not")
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
		n.must("install --wrap bridge --as-portmap")
		const inodes = `find /opt/cni -type f -printf '%i %T@ %p\n' | sort`
		before := n.Sh(inodes)
		testbed.Equal(n.Node, "output", n.must("install --wrap bridge --as-portmap"), "Nothing needs to change.\n")
		testbed.Equal(n.Node, "files", n.Sh(inodes), before)
	})
}

func TestDryRunPrintsADiffThatGitApplies(t *testing.T) {
	run(t, func(n node) {
		text := strings.TrimSpace(strings.ReplaceAll(stock, "\n", "\r\n"))
		n.WriteFile(conflist, text, 0o644)
		before := n.Tree()

		plan := n.must("install --dry-run")
		n.Contains(plan, "would copy "+shim, "would edit "+conflist)
		n.Contains(n.must("install --dry-run --as-portmap --wrap bridge"), "would save "+portmap, `+    {"type": "iptables-shim"`)
		n.ExpectTree("after a dry run", before)
		testbed.Equal(n.Node, "state", n.Sh("find /var/lib /var/log /run/portmap-shim -mindepth 1 || true"), "")

		n.Exec([]string{"git", "apply", "--whitespace=nowarn"}, testbed.Stdin(plan)).OK()
		n.holds(conflist, retyped(text))
	})
}

func TestJSONListsTheSameActionsAsADryRun(t *testing.T) {
	run(t, func(n node) {
		for _, step := range [][2]string{
			{"install", "copy " + wrapper + "; copy " + shim + "; edit " + conflist},
			{"install --as-portmap", "save " + portmap + "; copy " + portmap},
			{"uninstall --purge", "restore " + portmap + "; edit " + conflist + "; remove " + wrapper + "; remove " + shim + "; remove " + shim + ".d"},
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

func TestInstallChangesNothingWhereAnAddWouldFail(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		refused := n.try("install --json", testbed.Without("net_admin"))
		testbed.Equal(n.Node, "exit", refused.Exit, 1)
		n.Contains(testbed.Decode[report](n.Node, refused.Stdout).Error.Error(), "permission-denied: no conflist was changed", "CAP_NET_ADMIN")
		n.fails(1, "install --force --bin-dir "+conflist, "not a directory", "--bin-dir")

		other := confDir + "/20-other.conflist"
		n.WriteFile(other, strings.Replace(named("other", stock), `"portmap",`, `"portmap", "markMasqBit": 32,`, 1), 0o644)
		n.fails(1, "install", "no conflist was changed", other, "markMasqBit")

		n.edit(other, `"markMasqBit": 32`, `"externalSetMarkChain": "KUBE-MARK-MASQ"`)
		n.fails(1, "install", other, "no such chain")

		n.Install(testbed.Broken)
		n.edit(other, `"externalSetMarkChain": "KUBE-MARK-MASQ"`, `"backend": "iptables"`)
		n.fails(1, "install", other, testbed.BrokenLibrary)
		n.Must(os.Remove(other))
		n.ExpectTree("after the refusals", before)

		// A network that demands no back end can do without iptables.
		n.must("install")
		n.holds(conflist, switched)
	})
}

func TestNoConflistNamesABinaryThatCannotRun(t *testing.T) {
	run(t, func(n node) {
		n.Sh(`mkdir /run/lone; cp ` + testbed.Shim + ` /run/lone`)
		lone := n.Exec(words("/run/lone/portmap-shim", "install"))
		testbed.Equal(n.Node, "exit", lone.Exit, 1)
		n.Contains(lone.Stderr, "put iptables-shim beside /run/lone/portmap-shim")

		n.Sh(`mkdir /run/noexec /run/full; mount -t tmpfs -o noexec none /run/noexec; mount -t tmpfs -o size=1m none /run/full`)
		n.fails(1, "install --force --bin-dir /run/noexec", "could not copy", "noexec")
		n.fails(1, "install --force --bin-dir /run/full", "could not copy", "no space left")
		testbed.Equal(n.Node, "binaries", n.Sh("find /run/noexec /run/full -maxdepth 1 -type f"), "")
		n.holds(conflist, stock)
	})
}

func TestUpgradeReplacesBinariesThatAreRunning(t *testing.T) {
	run(t, func(n node) {
		n.must("install --as-portmap")
		repairing := n.Spawn(words(shim, "explain 8080 --wait 1h"))
		defer repairing.Kill()

		next := n.nextRelease()
		n.Exec(words(next, "install --binaries-only")).OK()
		n.isCopyOf(shim, next)
		n.isCopyOf(portmap, next)
		n.isCopyOf(wrapper, "/run/next/iptables-shim")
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
		n.Contains(n.Text("/opt/cni/source"), "iptables-shim")
		n.ForwardsThroughShim()

		n.Exec(words("/portmap-shim", "uninstall --host-root /host --purge"), container).OK()
		n.ExpectTree("after the purge", before)
	})
}

func TestWrappedPluginsWorkAndKeepTheirCapabilities(t *testing.T) {
	run(t, func(n node) {
		n.Contains(n.must("install --wrap bridge,firewall"), "bridge is wrapped, firewall is wrapped, portmap becomes portmap-shim")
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
		n.must("install")
		n.Lacks(n.Text(conflist), "portmap-shim")
		n.Launch("a", 8080)
		n.Client.Expect(testbed.TCP(8080), "a")
		n.Lacks(n.Rules(), "portmap-shim")
	})
}

func TestWrapSaysWhichTypesItCannotFind(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		n.fails(1, "install --wrap firewall,brigde", "nothing was changed", `"brigde"`, `"bridge" "firewall" "portmap"`)
		n.fails(2, "install --wrap iptables-shim", "other plugins")
		n.fails(2, "install --wrap bridge,", "other plugins")
		n.fails(2, "install --wrap bridge --binaries-only", "binaries-only")
		n.fails(2, "install bridge", "--help")
		n.ExpectTree("after the refusals", before)

		n.Contains(n.must("install --wrap ptp"), `no network there has a plugin "ptp"`)
		n.holds(conflist, switched)
	})
}

func TestInstallSaysWhenNoNetworkMapsPorts(t *testing.T) {
	run(t, func(n node) {
		n.Sh("rm -r " + testbed.DeployedRoot)
		n.Contains(n.must("install"), "copied "+shim, "no network there has portmap")
	})
}

func TestInstallDoesNotWrapAPluginThatWouldThenHaveNoIptables(t *testing.T) {
	run(t, func(n node) {
		n.KubeletUses(testbed.Legacy)
		n.Install(testbed.NFTOnly)
		n.WriteFile(conflist, `{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "ptp"}, {"type": "firewall"}]}`, 0o644)
		before := n.Tree()
		n.fails(1, "install --wrap firewall", "mode-mismatch", "with firewall wrapped")
		n.ExpectTree("after the refusal", before)
	})
}

func TestInstallTellsOfWhatLooksMistyped(t *testing.T) {
	run(t, func(n node) {
		n.edit(conflist, `"portmap",`, `"portmap", "hostRoot": "/hots",`)
		n.fails(1, "install --bin-dir /opt/cni/bn", "nothing was changed", "the other plugins are in "+binDir)
		n.Contains(n.must("install --dry-run --force --bin-dir /opt/cni/bn"), "it has none of the plugins that "+confDir, `"/hots" does not exist`)
	})
}
