package agent

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestItWaitsBeforeItRestoresAPodThatStockMayHaveDeleted(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		a := n.StartAgent().AwaitReady()

		n.Del(pod, web, testbed.Stock)

		a.AwaitMetric(1, "mappings", `state="missing"`)
		testbed.Equal(n, "restores when it has seen the loss", a.Metric("repairs_total", restored), 0)
		a.AwaitAnswer(webPort, "a:80")
	})
}

func TestADeadPodsRulesGoWithItsLink(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		a := n.StartAgent().AwaitReady()
		awaitRest(a)

		pod.Kill()

		a.Await("the rules to go", func() bool { return !n.Holds(pod) })
	})
}

func TestItSeesALegacyRulesetOfTheSameSize(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		awaitRest(a)

		n.Sh("iptables-legacy-save -t nat | sed 's/10.88.0.2:80/10.88.0.9:80/' | iptables-legacy-restore")

		a.AwaitAnswer(webPort, "a:80")
	})
}

func TestItComesBackToAPodWhoseAddWasRunningDuringAReload(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		a := n.StartAgent().AwaitReady()
		// The ADD is stopped at its second write of the record, when it has read its rules back.
		slowly := testbed.Via("strace", "-f", "-o", "/dev/null", "-e", "trace=renameat,renameat2", "-e", "inject=renameat,renameat2:delay_enter=2000000")
		add := n.Start(testbed.Add, n.Pod("a"), web, slowly)
		a.AwaitAnswer(webPort, "a:80")

		n.ReloadFirewall()
		add.Wait().OK()

		a.AwaitAnswer(webPort, "a:80")
	})
}

func TestATeardownIsReportedWhileTheAgentTriesIt(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		defer n.HoldLock()()
		n.Del(pod, web, testbed.Config(`"teardownTimeout": "5s"`))
		a := n.StartAgent()
		a.Await("its try", func() bool { return n.Running("--noflush") })

		n.Contains(n.Command("doctor").Stdout, "pending-teardown")
		testbed.Equal(n, "repair finds nothing", strings.HasPrefix(n.Command("repair", "--dry-run").Stdout, "Nothing"), false)
	})
}
