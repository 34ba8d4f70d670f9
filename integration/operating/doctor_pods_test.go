package operating

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestDoctorShowsAPendingTeardownWithItsAgeAndCause(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		leavePending(n, n.Pod("a"))
		n.Install(testbed.LegacyDefault)
		n.Sh(`sed -i -E "s/\"since\":\"[^\"]*\"/\"since\":\"$(date -u -d '2 hours ago' +%FT%TZ)\"/" ` + testbed.DataDir + "/pending/*")
		doctor(n).finds("error", "pending-teardown", "shop/front", "pending for 2h", "binary-broken", testbed.BrokenLibrary)
		repair(n).OK()
		doctor(n).lacks("pending-teardown")
	})
}

func TestDoctorFindsTheRulesOfDeadOwners(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		rebooted, crashed := n.Pod("rebooted"), n.Pod("crashed")
		n.Add(rebooted, web)
		rewriteRecords(n, fromAnotherBoot)
		n.Add(crashed, testbed.Map(8081, 80))
		crashed.Kill()
		r := doctor(n)
		r.finds("warning", "dead-owner", "8080/tcp", "earlier boot")
		r.finds("warning", "dead-owner", "8081/tcp", crashed.Netns)
	})
}

func TestDoctorFindsTheRulesOfAnEarlierCluster(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web, testbed.Stock)
		doctor(n).finds("warning", "unknown-owner", pod.ID[:12], "8080/tcp", "--remove")

		pod.Kill()
		doctor(n).finds("warning", "dead-owner", pod.ID[:12], "8080/tcp", "no pod has its address")
	})
}

func TestDoctorFindsAShadowedPort(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("old"), web, named)
		newer := n.Pod("new")
		n.Add(newer, web)
		doctor(n).finds("error", "shadowed-port", newer.ID[:12]+" takes", "8080/tcp of pod shop/front")
	})
}

func TestDoctorFindsLivePodsWithoutRules(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web, named)
		n.ReloadFirewall()
		doctor(n).finds("error", "missing-rules", "shop/front", "repair")
	})
}

func TestDoctorKeepsToOneScreenWhenManyPodsFailAlike(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		for i := range 20 {
			n.Add(n.Ghost(fmt.Sprint("p", i)), testbed.Map(9000+i, 80))
		}
		n.ReloadFirewall()
		text := n.Command("doctor").Stdout
		n.Contains(text, "and 17 more of missing-rules", "20 errors")
		if lines := strings.Count(text, "\n"); lines > 40 {
			n.Errorf("%d lines:\n%s", lines, text)
		}
	})
}

func TestDoctorFindsRecordsThatItCannotUse(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		rewriteRecords(n, `s/"format":1/"format":99/`)
		doctor(n).finds("warning", "newer-record", "version-skew", "format 99")
		rewriteRecords(n, `s/"format":99.*//`)
		doctor(n).finds("warning", "damaged-record", testbed.DataDir)
	})
}

func TestCommandsUseTheDataFolderThatTheConflistNames(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		const elsewhere = `"dataDir": "/var/lib/elsewhere"`
		leavePending(n, n.Pod("a"), testbed.Config(elsewhere))
		doctor(n).finds("error", "pending-teardown")
		n.Sh("rm -r /run/portmap-shim") // as a reboot does, so that only the conflist tells
		doctor(n).lacks("pending-teardown")
		n.Contains(n.Command("doctor", "--data-dir", "/var/lib/elsewhere").Stdout, "pending-teardown")
		for _, plugin := range []string{shimWith(elsewhere), `{"type": "iptables-shim", "delegate": ` + shimWith(elsewhere) + `}`} {
			writeConflist(n, plugin)
			doctor(n).finds("error", "pending-teardown", "shop/front")
		}
	})
}
