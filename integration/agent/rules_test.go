// Package agent tests portmap-shim-agent on a test node. How fast it answers a
// change is for the benchmarks; here its routine pass is an hour away, so whatever
// it does is its answer to the change.
package agent

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

var (
	web     = testbed.Map(8080, 80)
	webPort = testbed.TCP(8080)
)

const restored = `action="restore"`

// awaitRest returns the number of passes, once the agent has made none for eight of its polls.
func awaitRest(a *testbed.Agent) (passes float64) {
	a.Await("the agent to rest", func() bool {
		passes = a.Metric("passes_total")
		time.Sleep(2 * time.Second)
		return a.Metric("passes_total") == passes
	})
	return passes
}

func TestPortsComeBackAfterEachReload(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("early"), web, testbed.DualStack)
		a := n.StartAgent().AwaitReady()
		n.Add(n.Pod("late"), testbed.Map(8081, 80))
		for range 3 {
			n.ReloadFirewall()
			a.AwaitAnswer(webPort, "early:80")
			a.AwaitAnswer(webPort.At(testbed.NodeV6), "early:80")
			a.AwaitAnswer(testbed.TCP(8081), "late:80")
		}
		a.AwaitMetric(3, "mappings", `state="live"`, fmt.Sprintf("store=%q", n.Store))
		n.Contains(a.Log(), "8080/tcp")
		n.Contains(n.Log(), "restored the rules for 8081/tcp")
		n.Lacks(a.Log(), "backing off")
	})
}

func TestOnePodsRulesComeBackAfterAnEdit(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web, testbed.Config(`"snat": false`))
		a := n.StartAgent().AwaitReady()
		awaitRest(a)
		if n.Store == testbed.Nftables {
			n.Sh("nft flush chain ip cni_hostport hostports")
		} else {
			n.Sh(fmt.Sprintf(`%s -t nat -F "$(%[1]s -t nat -S | sed -n 's/^-N \(CNI-DN-.*\)/\1/p')"`, n.Store))
		}
		a.AwaitAnswer(webPort, "a:80")
	})
}

func TestItsOwnWritesDoNotKeepItAwake(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.ReloadFirewall()
		a := n.StartAgent().AwaitReady()
		n.Client.Expect(webPort, "a:80")
		testbed.Equal(n, "passes: the repair and its check", awaitRest(a), 2)
		testbed.Equal(n, "restores", a.Metric("repairs_total", restored), 1)
	})
}

func TestConstantCommitsOfKubeProxyNeitherBusyNorBlindIt(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.KubeletUses(n.Store)
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		before, began := awaitRest(a), time.Now()
		n.Sh(fmt.Sprintf("for port in {1..80}; do %s -w -t nat -A KUBE-SERVICES -p tcp --dport $port -j RETURN; sleep 0.05; done", n.Store))
		// The first five commits get a pass each, and then one gets it every five seconds.
		if passes, most := a.Metric("passes_total")-before, 6+time.Since(began).Seconds()/5; passes > most {
			n.Errorf("%.0f passes for 80 commits, want at most %.0f", passes, most)
		}
		n.ReloadFirewall()
		a.AwaitAnswer(webPort, "a:80")
	}, testbed.Legacy, testbed.IptablesNFT)
}

func TestDeletedPodsNeverComeBack(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("stays"), web)
		var gone []*testbed.Pod
		for i := range 6 {
			gone = append(gone, n.Pod(fmt.Sprint("gone", i)))
			n.Add(gone[i], testbed.Map(9000+i, 80))
		}
		a := n.StartAgent().AwaitReady()
		// Their namespaces stay, and each DEL meets another moment of the agent's repair.
		for i, pod := range gone {
			n.ReloadFirewall()
			time.Sleep(time.Duration(i) * 50 * time.Millisecond)
			n.Del(pod, testbed.Map(9000+i, 80))
		}
		a.AwaitAnswer(webPort, "stays:80")
		awaitRest(a)
		for i, pod := range gone {
			testbed.Equal(n, "rules of "+pod.Name, n.Holds(pod), false)
			n.Client.Expect(testbed.TCP(9000+i), testbed.Nobody)
		}
	})
}

func TestRoutinePassRemovesTheRulesOfACrashedPod(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		a := n.StartAgent("--every=1s").AwaitReady()
		pod.Kill()
		a.Await("the rules to go", func() bool { return !n.Holds(pod) })
	})
}

func TestPendingTeardownIsShownAndRetriedUntilItIsFinished(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		a := n.StartAgent().AwaitReady()
		n.Install(testbed.Broken)
		n.Del(pod, web)
		a.AwaitMetric(1, "pending_teardowns")
		a.AwaitMetric(1, "findings", `code="pending-teardown"`, `severity="error"`)
		a.Await("a second try", func() bool { return a.Metric("repairs_total", `action="finish"`, `outcome="failure"`) >= 2 })
		testbed.Equal(n, "it has an age", a.Metric("oldest_pending_teardown_seconds") > 1, true)
		testbed.Equal(n, "repair's warnings", strings.Count(a.Log(), "level=warning")-strings.Count(a.Log(), "new error"), 1)
		testbed.Equal(n, "doctor's warnings of it", strings.Count(a.Log(), "new error: pending-teardown"), 1)

		n.Install(testbed.LegacyDefault)
		a.AwaitMetric(0, "pending_teardowns")
		a.AwaitMetric(0, "findings", `code="pending-teardown"`)
		testbed.Equal(n, "its age", a.Metric("oldest_pending_teardown_seconds"), 0)
		testbed.Equal(n, "its rules", n.Holds(pod), false)
	})
}

// leaveHangingTeardown leaves pending the teardown of a wrapped plugin, whose next DEL hangs for an hour.
func leaveHangingTeardown(n *testbed.Node) {
	n.WriteFile("/opt/plugins/script", "#!/bin/sh\n[ -e /run/hang ] && exec "+testbed.HungCommand+"\nexit 1\n", 0o755)
	n.Del(n.Ghost("wrapped"), testbed.Plugin(testbed.Wrapper), testbed.Env("CNI_PATH", "/opt/plugins"), testbed.Config(`"delegate": {"type": "script"}`))
	n.WriteFile(testbed.DeployedConflist, `{"cniVersion": "1.1.0", "name": "pods",
		"plugins": [{"type": "iptables-shim", "teardownTimeout": "1h", "delegate": {"type": "script"}}]}`, 0o644)
	n.Sh("touch /run/hang")
}

func TestAHangingTeardownDoesNotHoldUpThePorts(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		leaveHangingTeardown(n)
		a := n.StartAgent("--conf-dir", testbed.DeployedConfDir).AwaitReady()
		a.Await("the teardown to hang", func() bool { return n.Running(testbed.HungCommand) })
		n.ReloadFirewall()
		a.AwaitAnswer(webPort, "a:80")
		testbed.Equal(n, "pending teardowns", a.Metric("pending_teardowns"), 1)
	})
}

func TestPortsThatCannotBeRestoredAreCountedAndTriedAgain(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web.Run(3), testbed.Config(`"backend": "iptables"`))
		a := n.StartAgent().AwaitReady()
		n.Install(testbed.Broken)
		n.ReloadFirewall()
		a.AwaitMetric(3, "mappings", `state="missing"`)
		a.AwaitMetric(1, "findings", `code="missing-rules"`)
		n.Contains(a.Log(), testbed.BrokenLibrary)

		n.Install(testbed.LegacyDefault)
		a.AwaitAnswer(webPort, "a:80")
		a.AwaitMetric(0, "mappings", `state="missing"`)
	})
}

func TestBacksOffFromAProgramThatKeepsFlushing(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		fighter := n.Spawn([]string{"sh", "-c", "while :; do " + testbed.ToolDir + "/nft flush ruleset; sleep 0.1; done"})
		a.AwaitMetric(1, "backing_off", `work="repair"`)
		a.Await("the log to say so", func() bool { return strings.Contains(a.Log(), "backing off") })
		a.AwaitMetric(1, "mappings", `state="missing"`)
		before, began := a.Metric("repairs_total", restored, `outcome="success"`), time.Now()
		time.Sleep(3 * time.Second)
		if more := a.Metric("repairs_total", restored, `outcome="success"`) - before; more > time.Since(began).Seconds() {
			n.Errorf("%.0f more restores in %s", more, time.Since(began))
		}

		fighter.Kill()
		a.AwaitAnswer(webPort, "a:80")
		a.AwaitMetric(0, "backing_off")
	})
}

func TestDryRunChangesNothing(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Add(n.Pod("a"), web)
		n.ReloadFirewall()
		before := d.Tree()
		a := startOnDeployment(d, "--dry-run", "--install")
		a.AwaitMetric(1, "mappings", `state="missing"`)
		a.Await("both plans", func() bool {
			return strings.Contains(a.Log(), "would restore") && strings.Contains(a.Log(), binDir+"/portmap")
		})
		n.Client.Expect(webPort, testbed.Nobody)
		d.ExpectTree("after a dry run", before)
		testbed.Equal(n, "repairs", a.Metric("repairs_total"), 0)
	})
}

func TestRemoveTakesAPodThatCannotBeJudged(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web, testbed.Stock)
		n.StartAgent("--remove", pod.ID).Await("its rules to go", func() bool { return !n.Holds(pod) })
	})
}

func TestFindsThePendingTeardownOfADELThatToldNobody(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		a := n.StartAgent().AwaitReady()
		awaitRest(a)
		n.Del(pod, web, n.InContainer(testbed.Empty, "mount --bind /dev/null "+operationsFile), testbed.Without("net_admin"), testbed.Without("sys_admin"))
		a.Await("its rules to go", func() bool { return !n.Holds(pod) })
		testbed.Equal(n, "counted DELs", a.Metric("operations_total", `verb="DEL"`), 0)
	})
}

func TestUnderIPVSANewAddressOfTheNodeGetsThePorts(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		n.Sh("ip link add kube-ipvs0 up type bridge; ip address add 10.96.0.1/32 dev kube-ipvs0")
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		awaitRest(a)
		n.Sh("ip address add 198.51.100.1/24 dev lan0; ip -netns lan address add 198.51.100.2/24 dev eth0")
		a.AwaitAnswer(webPort.At("198.51.100.1"), "a:80")
	})
}

func TestAContainersWayOutComesBackToo(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WriteFile(conflist, strings.Replace(testbed.StockConflist, `"isDefaultGateway"`, `"ipMasq": true, "isDefaultGateway"`, 1), 0o644)
		n.Client.Serve(testbed.ClientV4, 443, "outside")
		stocks := d.Launch("stocks", 8080)
		a := inPod(n)
		n.ReloadFirewall()
		n.Sh(string(n.Store) + " -w -P FORWARD DROP")
		a.Await("an answer from outside", func() bool {
			_, source := stocks.Ask(testbed.TCP(443).At(testbed.ClientV4), time.Second)
			return source == testbed.NodeV4
		})
		a.AwaitMetric(1, "mappings", `state="live"`)
		awaitRest(a)
	}, testbed.Legacy, testbed.IptablesNFT)
}

func TestAFenceComesBackAfterAReload(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Install(testbed.Broken)
		n.Del(pod, web)
		a := n.StartAgent().AwaitReady()
		fenced := func() bool { return strings.Contains(n.Sh("nft list ruleset"), "fence") }
		// The next try of the teardown would raise it too, so one flush may not show that a pass does.
		a.Await("a pass that restores it", func() bool {
			n.Sh("nft flush ruleset")
			a.Await("the fence", fenced)
			return a.Metric("repairs_total", restored, `outcome="success"`) > 0
		})
		n.Client.Expect(webPort, testbed.Nobody)

		n.Install(testbed.LegacyDefault)
		a.Await("the fence to go", func() bool { return !fenced() })
	})
}
