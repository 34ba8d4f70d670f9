package agent

import (
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const operationsFile = "/run/portmap-shim/operations"

func TestOperationsAreCountedWhateverTheLog(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := n.StartAgent()
		pod := n.Pod("secret-name")
		n.Add(pod, testbed.Map(18765, 80), testbed.Config(`"logLevel": "error", "logFile": "/var/log/other.log"`))
		n.Call(testbed.Add, pod, testbed.Map(99999, 80)).Refused(7)
		n.Call("NONSENSE", pod)
		n.Call(testbed.Check, pod, testbed.Map(18765, 80), n.InContainer(testbed.Empty)).OK()
		a.AwaitMetric(3, "operations_total")
		testbed.Equal(n, "good ADDs", a.Metric("operations_total", `verb="ADD"`, `outcome="success"`), 1)
		testbed.Equal(n, "bad ADDs", a.Metric("operations_total", `verb="ADD"`, `outcome="failure"`, `cause="invalid-config"`), 1)
		testbed.Equal(n, "timed ADDs", a.Metric("operation_duration_seconds_count", `verb="ADD"`), 2)

		a.AwaitMetric(1, "mappings")
		_, page := a.Request(http.MethodGet, "/metrics")
		n.Lacks(page, pod.Name, pod.ID[:12], pod.IPv4, `"18765`)

		n.Del(pod, testbed.Without("net_admin"))
		a.AwaitMetric(1, "operations_total", `verb="DEL"`, `outcome="failure"`, `cause="permission-denied"`)
	})
}

func TestCountingNeedsNoAgentAndIsBounded(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Call(testbed.Status, nil).OK()
		_, err := os.Stat(operationsFile)
		testbed.Equal(n, "no file without an agent", os.IsNotExist(err), true)

		n.StartAgent().Kill()
		n.Sh("truncate --size 1M " + operationsFile)
		n.Call(testbed.Status, nil).OK()
		testbed.Equal(n, "its size", n.Sh("stat --format %s "+operationsFile), "1048576\n")

		a := n.StartAgent()
		n.Call(testbed.Status, nil).OK()
		a.AwaitMetric(1, "operations_total", `verb="STATUS"`)
	})
}

func TestEachAgentCountsAcrossTheFilesReplacement(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		first, second := n.StartAgent(), n.SpawnAgent([]string{"--listen", "127.0.0.1:9652"})
		second.Address = "127.0.0.1:9652"
		second.AwaitReady()
		n.Call(testbed.Status, nil).OK()
		// A line that is torn, and then enough for the file to be replaced.
		n.Sh(`line=$(cat ` + operationsFile + `); { echo '{"verb":"AD'; yes "$line" | head -n 9999; } >>` + operationsFile)
		for _, a := range []*testbed.Agent{first, second} {
			a.AwaitMetric(10000, "operations_total")
		}
		first.Await("an empty file", func() bool { return n.TrySh("stat --format %s "+operationsFile).Stdout == "0\n" })
		n.Call(testbed.Status, nil).OK()
		for _, a := range []*testbed.Agent{first, second} {
			a.AwaitMetric(10001, "operations_total")
		}
	})
}

func TestShadowedPortsAreCounted(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := n.StartAgent()
		n.Add(n.Pod("old"), web)
		n.Add(n.Pod("new"), web)
		a.AwaitMetric(1, "mappings", `state="shadowed"`)
		a.AwaitMetric(1, "findings", `code="shadowed-port"`)
		testbed.Equal(n, "live ports", a.Metric("mappings", `state="live"`), 1)
	})
}

func TestThePluginsDoNotLinkTheAgentsLibraries(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "./plugins/portmap-shim", "./plugins/iptables-shim")
	list.Dir = testbed.Checkout()
	packages, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, library := range []string{"prometheus", "fsnotify", "k8s.io/client-go", "k8s.io/api"} {
		if strings.Contains(string(packages), library) {
			t.Errorf("a plugin links %s", library)
		}
	}
}

func TestAnotherProgramsDropBecomesAFinding(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		a.AwaitMetric(1, "findings", `code="no-conflist"`)
		n.Sh("iptables-nft -P FORWARD DROP")
		a.AwaitMetric(1, "findings", `code="forward-drop"`, `severity="error"`)
	})
}

// Each further group adds to the time of every build, and to the agent's memory.
func TestOnlyTheCoreAPIGroupIsLinked(t *testing.T) {
	list := exec.Command("sh", "-c", "go list -deps ./plugins/... | grep ^k8s.io/api/")
	list.Dir = testbed.Checkout()
	if groups, err := list.Output(); string(groups) != "k8s.io/api/core/v1\n" {
		t.Errorf("got %v:\n%s", err, groups)
	}
}
