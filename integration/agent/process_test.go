package agent

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestSIGTERMLeavesTheRulesAndNoChild(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		leaveHangingTeardown(n)
		a := n.StartAgent("--conf-dir", confDir).AwaitReady()
		a.Await("the teardown to hang", func() bool { return n.Running(testbed.HungCommand) })
		n.Lacks(a.Stop().OK().Stderr, "level=warning")
		testbed.Equal(n, "a child is left", n.Running(testbed.HungCommand), false)
		n.Client.Expect(webPort, "a:80")
	})
}

func TestTwoAgentsAreHarmless(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.Add(n.Pod("a"), web)
		rules := n.Rules()
		first := startOnDeployment(d, "--install").AwaitReady()
		second := n.SpawnAgent(append([]string{"--every=1h", "--install"}, folders...))
		second.Await("it to find the port taken", func() bool { return strings.Contains(second.Log(), "address already in use") })

		n.ReloadFirewall()
		n.Sh("cp --remove-destination " + testbed.StockPortmap + " " + binDir)
		first.AwaitAnswer(webPort, "a:80")
		first.Await("the install", func() bool { return isInstalled(n) })
		awaitRest(first)
		testbed.Equal(n, "lines of rules", strings.Count(n.Rules(), "8080"), strings.Count(rules, "8080"))
		n.Lacks(first.Log()+second.Log(), "backing off")

		first.Stop().OK()
		second.AwaitReady()
		n.ReloadFirewall()
		second.AwaitAnswer(webPort, "a:80")
	})
}

func TestRepairEveryWorksBesideIt(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		rules := n.Rules()
		a := n.StartAgent().AwaitReady()
		defer n.Spawn([]string{testbed.Shim, "repair", "--every", "200ms"}).Kill()
		n.ReloadFirewall()
		a.AwaitAnswer(webPort, "a:80")
		awaitRest(a)
		testbed.Equal(n, "lines of rules", strings.Count(n.Rules(), "8080"), strings.Count(rules, "8080"))
	})
}

func TestListenerIsOnLoopbackAndOnlyReads(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := n.StartAgent()
		testbed.Equal(n, "listeners", n.Sh("ss -Hltn | awk '{ print $4 }'"), "127.0.0.1:9651\n")
		for _, c := range []struct {
			method, path string
			status       int
		}{
			{http.MethodHead, "/metrics", http.StatusOK},
			{http.MethodPost, "/metrics", http.StatusMethodNotAllowed},
			{http.MethodDelete, "/readyz", http.StatusMethodNotAllowed},
			{http.MethodGet, "/debug/pprof/", http.StatusNotFound},
		} {
			status, _ := a.Request(c.method, c.path)
			testbed.Equal(n, c.method+" "+c.path, status, c.status)
		}
	})
}

func TestListenTakesEitherFamilyInBracketsOrNothing(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for listen, address := range map[string]string{"[192.0.2.1]:9000": "192.0.2.1:9000", "[2001:db8::1]:9000": "[2001:db8::1]:9000"} {
			a := n.SpawnAgent([]string{"--listen", listen})
			a.Address = address
			a.AwaitReady().Stop().OK()
		}
		n.Add(n.Pod("a"), web)
		n.ReloadFirewall()
		n.SpawnAgent([]string{"--listen="}).AwaitAnswer(webPort, "a:80")
		testbed.Equal(n, "listeners", n.Sh("ss -Hltn"), "")
	})
}

func TestCommandLine(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		version := strings.TrimPrefix(n.Command("version").OK().Stdout, "portmap-shim")
		testbed.Equal(n, "--version", n.Exec([]string{testbed.AgentBinary, "--version"}).OK().Stdout, "portmap-shim-agent"+version)
		for line, complaint := range map[string]string{
			"--listen 9651":                           "must be like 127.0.0.1:9651",
			"--listen :99999":                         "must be like 127.0.0.1:9651",
			"--every 0":                               "above zero",
			"--daemonset portmap-shim":                "must be like kube-system/",
			"--host-root /nowhere":                    "not a folder",
			"--as-portmap":                            "need --install",
			"--install --wrap portmap-shim":           "--wrap",
			"--install --wrap bridge --binaries-only": "binaries-only",
			"--install --nonsense":                    "unknown flag",
			"install":                                 "unknown command",
		} {
			reply := n.Exec(append([]string{testbed.AgentBinary}, strings.Fields(line)...))
			testbed.Equal(n, "exit status of "+line, reply.Exit, 2)
			n.Contains(reply.Stderr, complaint)
		}
	})
}

func TestManualHasEveryFlagAndMetric(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		manual, err := os.ReadFile(testbed.CheckoutDir + "/docs/agent.md")
		n.Must(err)
		help := n.Exec([]string{testbed.AgentBinary, "--help"}).OK().Stdout
		for _, command := range []string{"repair", "install"} {
			n.Contains(help, regexp.MustCompile(` --[a-z-]+`).FindAllString(strings.SplitN(n.Command(command, "--help").Stdout, "\nFlags:", 2)[1], -1)...)
		}
		for _, flag := range regexp.MustCompile(`(?m)^ +(--[a-z-]+)`).FindAllStringSubmatch(help, -1) {
			n.Contains(string(manual), "`"+flag[1])
		}

		a := n.StartAgent().AwaitReady()
		a.Await("a finding", func() bool { return a.Metric("findings") > 0 })
		_, page := a.Request(http.MethodGet, "/metrics")
		for _, metric := range regexp.MustCompile(`# TYPE portmap_shim_(\w+)`).FindAllStringSubmatch(page, -1) {
			n.Contains(string(manual), "`"+metric[1]+"`")
		}
		for _, name := range regexp.MustCompile(`portmap_shim_\w+`).FindAllString(n.Sh("cat "+testbed.CheckoutDir+"/conf/alerts.yaml"), -1) {
			n.Contains(page, fmt.Sprintf("# TYPE %s ", name))
		}
	})
}

// The testbed has no cgroup of its own to limit, so files stand in for those of either version.
func TestMemoryLimitIsAQuarterOfTheCgroups(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh(`mount -t tmpfs none /sys/fs/cgroup
			while IFS=: read -r _ controller path; do
				folder=/sys/fs/cgroup/$controller$path; mkdir -p $folder
				echo $((512 << 20)) | tee $folder/memory.max >$folder/memory.limit_in_bytes
			done </proc/self/cgroup`)
		n.Contains(n.StartAgent().Stop().Stderr, "at most 128 MiB")
		n.Contains(n.SpawnAgent(nil, testbed.Env("GOMEMLIMIT", "100MiB")).AwaitReady().Log(), "at most 100 MiB")
	})
}

func TestAClientThatFillsTheListenerStopsNoWork(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		for range 200 {
			silent, err := net.Dial("tcp", a.Address)
			n.Must(err)
			defer silent.Close()
		}
		n.ReloadFirewall()
		a.AwaitAnswer(webPort, "a:80")
		a.AwaitReady().Stop().OK()
	})
}
