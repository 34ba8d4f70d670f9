package operating

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestRepairFinishesAPendingTeardownOnceItCan(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leavePending(n, pod)
		reply := repair(n)
		testbed.Equal(n, "exit status", reply.Exit, 1)
		n.Contains(reply.Stdout, "could not finish the teardown of pod shop/front", testbed.BrokenLibrary)

		n.Install(testbed.LegacyDefault)
		n.Contains(repair(n).OK().Stdout, "finished the teardown of pod shop/front")
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
		testbed.Equal(n, "a second repair", repair(n).OK().Stdout, "Nothing needs repair.\n")
	})
}

func TestRepairRemovesTheDeadAndSparesTheLiving(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		rebooted, crashed, live := n.Pod("rebooted"), n.Pod("crashed"), n.Pod("live")
		n.Add(rebooted, testbed.Map(8081, 80))
		rewriteRecords(n, fromAnotherBoot)
		n.Add(crashed, testbed.Map(8082, 80), testbed.DualStack)
		n.Add(live, web)
		crashed.Kill()

		before := everything(n)
		n.Contains(repair(n, "--dry-run").OK().Stdout, "would remove the rules for 8081/tcp", "would remove the rules for 8082/tcp")
		testbed.Equal(n, "the node after a dry run", everything(n), before)

		done := testbed.Decode[struct {
			Actions []struct{ Action, Container string }
		}](n, repair(n, "--json").OK().Stdout)
		testbed.Equal(n, "actions", fmt.Sprint(done.Actions), fmt.Sprintf("[{remove %s} {remove %s}]", rebooted.ID, crashed.ID))
		testbed.Equal(n, "holds the dead", n.Holds(rebooted) || n.Holds(crashed), false)
		n.Client.Expect(webPort, "live:80")
		n.Contains(n.Log(), "removed the rules for 8082/tcp")
	})
}

func TestRepairRestoresPortsAfterAFirewallReload(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		older, newer, deleted := n.Pod("older"), n.Pod("newer"), n.Pod("deleted")
		n.Add(older, web, testbed.Map(8081, 80), testbed.DualStack)
		n.Add(newer, web, testbed.Map(53, 80).UDP())
		n.Add(deleted, testbed.Map(8082, 80))
		n.ReloadFirewall()
		n.Del(deleted)
		n.Client.Expect(testbed.UDP(53).From(4000), testbed.Nobody)

		said := repair(n).OK().Stdout
		if first, second := strings.Index(said, older.ID[:12]), strings.Index(said, newer.ID[:12]); first < 0 || second < first {
			n.Errorf("not restored oldest first:\n%s", said)
		}
		n.Client.Expect(webPort, "newer:80")
		n.Client.Expect(testbed.TCP(8081).At(testbed.NodeV6), "older:80")
		n.Client.Expect(testbed.UDP(53).From(4000), "newer:80")
		n.Self.Expect(webPort.At("127.0.0.1"), "newer:80")
		testbed.Equal(n, "holds the deleted pod", n.Holds(deleted), false)
		testbed.Equal(n, "a second repair", repair(n).OK().Stdout, "Nothing needs repair.\n")
	})
}

func TestRepairGivesNoPortBackFromANewerPod(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("older"), web)
		n.ReloadFirewall()
		n.Add(n.Pod("newer"), web)
		repair(n).OK()
		n.Client.Expect(webPort, "newer:80")
	})
}

func TestRepairRestoresAFlushedEntryChain(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		if n.Store == testbed.Nftables {
			n.Sh("nft flush chain ip cni_hostport prerouting")
		} else {
			n.Sh(string(n.Store) + " -t nat -F PREROUTING")
		}
		testbed.Equal(n, "state", list(n)[0].State, "missing")
		n.Contains(repair(n).OK().Stdout, "restored")
		n.Client.Expect(webPort, "a:80")
	})
}

func TestRepairDoesNotBringBackAPodWhoseTeardownIsPending(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leavePending(n, pod)
		n.ReloadFirewall()
		n.Install(testbed.LegacyDefault)
		repair(n).OK()
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestRepairRemovesWhatItCannotJudgeOnlyWhenTold(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		stocks, other, live := n.Pod("stocks"), n.Pod("other"), n.Pod("live")
		n.Add(stocks, testbed.Map(8081, 80), testbed.Stock, testbed.DualStack)
		n.Add(other, testbed.Map(8082, 80), testbed.Stock)
		n.Add(live, web)
		n.Contains(repair(n).OK().Stdout, "kept the rules for 8081/tcp", "--remove "+stocks.ID[:12])

		before := n.Rules()
		for id, problem := range map[string]string{stocks.ID[:5]: "no rule or record", live.ID: "is running", stocks.ID + ",typo": "typo"} {
			reply := repair(n, "--remove", id)
			testbed.Equal(n, "exit status", reply.Exit, 1)
			n.Contains(reply.Stderr, problem)
		}
		testbed.Equal(n, "rules after refusals", n.Rules(), before)

		repair(n, "--remove", stocks.ID[:12]).OK()
		testbed.Equal(n, "holds stocks, other", [2]bool{n.Holds(stocks), n.Holds(other)}, [2]bool{false, true})
		repair(n, "--remove", other.ID).OK()
		testbed.Equal(n, "holds other", n.Holds(other), false)
	})
}

func TestRepairLeavesANewerReleasesRecordAndDropsADamagedOne(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		rewriteRecords(n, `s/"format":1/"format":99/`)
		n.Contains(repair(n).OK().Stdout, "a newer release wrote it")
		rewriteRecords(n, `s/"format":99.*//`)
		n.Contains(repair(n).OK().Stdout, "discarded "+testbed.DataDir)
		testbed.Equal(n, "records", n.Sh("ls "+testbed.DataDir+"/records"), "")
		n.Client.Expect(webPort, "a:80")
	})
}

func TestRepairIsSafeBesideAddsAndDels(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		loop := n.Spawn([]string{"sh", "-c", "while :; do " + testbed.Shim + " repair; done"})
		defer loop.Kill()
		busy := n.Ghost("busy")
		for range 15 {
			n.Add(busy, testbed.Map(9000, 80))
			testbed.Equal(n, "holds the pod after ADD", n.Holds(busy, n.Store), true)
			n.Del(busy)
			testbed.Equal(n, "holds the pod after DEL", n.Holds(busy, n.Store), false)
		}
	})
}

func TestRepairFromAContainerWithTheHostsRoot(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		const elsewhere = `"dataDir": "/var/lib/elsewhere"`
		writeConflist(n, shimWith(elsewhere))
		n.Add(n.Pod("a"), web, testbed.Config(elsewhere))
		n.ReloadFirewall()
		n.Exec([]string{"/opt/host" + testbed.Shim, "repair", "--host-root", "/opt/host", "--conf-dir", confDir},
			testbed.Via("unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec",
				`mkdir /opt/host; mount --rbind / /opt/host; for d in /usr/sbin /var/lib /run; do mount -t tmpfs tmpfs $d; done; "$@"`, "-")).OK()
		n.Client.Expect(webPort, "a:80")
	})
}

func TestRepairSaysWhenItCannotEnterTheHostsRoot(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		reply := n.Exec([]string{testbed.Shim, "repair", "--host-root", "/opt"}, testbed.Without("sys_chroot"))
		testbed.Equal(n, "exit status", reply.Exit, 1)
		n.Contains(reply.Stderr, "CAP_SYS_CHROOT")
	})
}

func TestRepairTellsOfAPodThatItCannotSee(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		hidden := n.InContainer(testbed.NFTDefault, "mount -t tmpfs tmpfs /opt", "touch /opt/netns", "mount --bind /run/netns/lan /opt/netns")
		n.Add(n.Pod("a"), web, hidden, testbed.Env("CNI_NETNS", "/opt/netns"))
		n.ReloadFirewall()
		n.Contains(repair(n).OK().Stdout, "kept the record", "/opt/netns cannot be seen")
		doctor(n).finds("warning", "unknown-owner", "no rules")
	})
}
