package faults

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// linkTools puts the machine's own tools of a mode into a folder, under a name
// such as "iptables" or "iptables-nft".
func linkTools(n *Node, dir, name, mode string) {
	n.Sh(fmt.Sprintf(`mkdir -p %s; for tool in "" -restore; do ln -sf %s/xtables-%s-multi %[1]s/%[4]s$tool; done`, dir, ToolDir, mode, name))
}

func TestSearchGoesFolderByFolderWithPathFirst(t *testing.T) {
	Run(t, func(n *Node) {
		n.KubeletUses(IptablesNFT)
		web := n.Ghost("web")
		expectWriter := func(want string) {
			n.Helper()
			n.Add(web, port80, debug, Env("PATH", "opt/relative:/opt/a:/opt/b"))
			Equal(n, "the binary", writer(n), "here: "+want)
		}

		linkTools(n, "/opt/relative", "iptables", "nft")
		expectWriter("/usr/sbin/iptables-restore")
		linkTools(n, "/opt/b", "iptables", "nft")
		expectWriter("/opt/b/iptables-restore")
		linkTools(n, "/opt/a", "iptables-nft", "nft")
		expectWriter("/opt/a/iptables-nft-restore")
		linkTools(n, "/opt/a", "iptables", "nft")
		expectWriter("/opt/a/iptables-restore")
		linkTools(n, "/opt/a", "iptables", "legacy")
		expectWriter("/opt/a/iptables-nft-restore")
	})
}

func TestTheIptablesThatK3sBundlesIsTheLastResort(t *testing.T) {
	Run(t, func(n *Node) {
		const data = "/var/lib/rancher/k3s/data"
		linkTools(n, data+"/0123/bin/aux", "iptables", "nft")
		n.Sh("ln -s " + data + "/0123 " + data + "/current")
		web := n.Ghost("web")

		n.Add(web, port80, debug)
		Equal(n, "the binary beside the host's", writer(n), "here: /usr/sbin/iptables-restore")

		n.Install(Empty)
		n.Add(web, port80, debug)
		Equal(n, "the binary when it is alone", writer(n), "here: "+data+"/current/bin/aux/iptables-restore")
	})
}

func TestARestoreToolInTheOtherModeIsPassedOver(t *testing.T) {
	Run(t, func(n *Node) {
		n.KubeletUses(IptablesNFT)
		n.Sh("ln -sf xtables-legacy-multi /usr/sbin/iptables-restore")
		web := n.Ghost("web")
		n.Add(web, port80)
		expectIn(n, web, IptablesNFT)
	})
}

func TestAKnownBadVersionIsTheLastResort(t *testing.T) {
	Run(t, func(n *Node) {
		n.InstallRelease("/opt/old", Release{Version: "1.8.2", Store: IptablesNFT, Wait: PolledWait, RestoreWait: PolledWait})
		web, path := n.Ghost("web"), Env("PATH", "/opt/old")

		n.Add(web, port80, debug, path)
		Equal(n, "the binary beside a good one", writer(n), "here: /usr/sbin/iptables-restore")

		n.Install(Empty)
		n.Add(web, port80, debug, path)
		Equal(n, "the binary when it is alone", writer(n), "here: /opt/old/iptables-restore")
	})
}

func TestTheHostsBinaryComesFirstAndTheContainersNext(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, runtime := n.Ghost("web"), n.InContainer(LegacyOnly)

		n.Add(web, port80, debug, runtime)
		Equal(n, "the binary", writer(n), "host: /usr/sbin/iptables-restore")

		n.Install(Broken)
		n.Contains(n.Del(web, debug, runtime).Stderr, "another stands in", "namespace host", BrokenLibrary)
		Equal(n, "the binary when the host's is broken", writer(n), "here: /usr/sbin/iptables-restore")
		expectIn(n, web, nowhere)
	})
}

func TestStateAndLogAreTheHostsWhateverTheContainerHas(t *testing.T) {
	table(t, Legacy, map[string]Sbin{"broken": Broken, "empty": Empty, "hung": Hung}, func(n *Node, sbin Sbin) {
		web := n.Pod("web")
		runtime := n.InContainer(sbin, "mount -t tmpfs none /var/lib", "mount -t tmpfs none /var/log")

		n.Add(web, port80, runtime)
		n.Client.Expect(TCP(8080), "web:80")
		Equal(n, "a record on the host", exists(fileOf(recordsDir, web)), true)

		Equal(n, "warnings", n.Del(web, port80, runtime).Stderr, "")
		expectIn(n, web, nowhere)
		Equal(n, "lines in the host's log", len(logLines(n)), 2)
	})
}

func TestHostRootServesAContainerThatCannotSeePID1(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		dir, hostRoot := hostAt(n)
		web, runtime := n.Pod("web"), n.InContainer(Empty, "mount -t tmpfs none /var/lib")

		n.Add(web, port80, debug, hostRoot, runtime, ownPIDs)
		Equal(n, "the binary", writer(n), "root "+dir+": /usr/sbin/iptables-restore")
		Equal(n, "a record on the host", exists(fileOf(recordsDir, web)), true)
		n.Client.Expect(TCP(8080), "web:80")

		n.Del(web, hostRoot, runtime, ownPIDs)
		expectIn(n, web, nowhere)
	})
}

func TestAHostRootThatCannotBeEnteredLosesNoTeardown(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		_, hostRoot := hostAt(n)
		web := n.Ghost("web")
		n.Add(web, port80)

		reply := n.Del(web, hostRoot, n.InContainer(Empty), Without("sys_chroot"))

		n.Contains(reply.Stderr, "permission-denied", "CAP_SYS_CHROOT")
		Equal(n, "pending teardowns", pendingCount(), 1)
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestAPID1ThatMayNotBeEnteredMeansNoHostAndNoWarning(t *testing.T) {
	Run(t, func(n *Node) {
		reply := n.Add(n.Ghost("web"), port80, debug, n.InContainer(NFTOnly), Without("sys_admin"))
		Equal(n, "the binary", writer(n), "here: /usr/sbin/iptables-restore")
		Equal(n, "warnings", reply.Stderr, "")
	})
}

func TestAChildSpeaksEnglishAndKeepsLibraryPathsOnlyInItsOwnNamespace(t *testing.T) {
	Run(t, func(n *Node) {
		beforeRestore(n, "iptables", "env >/run/env")
		web := n.Ghost("web")
		add := []Option{port80, Env("LC_ALL", "de_DE.UTF-8"), Env("LD_LIBRARY_PATH", "/opt/lib"), Env("XTABLES_LOCKFILE", "/opt/lock")}

		n.Add(web, add...)
		n.Contains(n.Sh("cat /run/env"), "LC_ALL=C\n", "LD_LIBRARY_PATH=/opt/lib", "XTABLES_LOCKFILE")

		n.Add(web, append(add, n.InContainer(Empty))...)
		n.Contains(n.Sh("cat /run/env"), "LC_ALL=C\n")
		n.Lacks(n.Sh("cat /run/env"), "LD_LIBRARY_PATH", "XTABLES_LOCKFILE")
	})
}

func TestACachedVersionEndsWithItsFile(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.KubeletUses(Legacy)
		n.Add(n.Ghost("first"), port80)
		web := n.Ghost("web")

		n.Sh("ln -sf xtables-nft-multi /usr/sbin/iptables; ln -sf xtables-nft-multi /usr/sbin/iptables-restore")
		n.Add(web, Map(8081, 80))
		expectIn(n, web, Legacy)

		n.Sh("echo rubbish >/usr/sbin/xtables-legacy-multi")
		n.Call(Add, web, Map(8081, 80), onlyIptables).Refused(internal, "binary-broken", "exec format error")
	})
}

func TestALibraryThatBreaksUnderACachedBinaryIsNoticed(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Ghost("first"), Map(8081, 80))
		n.WriteFile("/opt/lib/"+BrokenLibrary, "", 0o644)
		web, broken := n.Pod("web"), Env("LD_LIBRARY_PATH", "/opt/lib")

		n.Call(Status, nil, broken, onlyIptables).Refused(notAvailable, "binary-broken", BrokenLibrary)
		n.Contains(n.Add(web, port80, broken).Stderr, "binary-broken", BrokenLibrary)
		expectIn(n, web, Nftables)
		n.Client.Expect(TCP(8080), "web:80")

		n.Add(web, port80)
		expectIn(n, web, IptablesNFT)
	})
}

func TestEveryReleaseOfIptablesForwardsAndTearsDown(t *testing.T) {
	releases := map[string]Release{}
	for _, release := range Releases {
		releases[release.String()] = release
	}
	table(t, IptablesNFT, releases, func(n *Node, release Release) {
		n.Install(Empty)
		n.InstallRelease("/usr/sbin", release)
		web := n.Pod("web")

		Equal(n, "warnings", n.Add(web, port80, DualStack).Stderr, "")
		expectIn(n, web, release.Store)
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		n.Call(Check, web, port80, DualStack).OK()

		n.Del(web)
		expectIn(n, web, nowhere)
	})
}
