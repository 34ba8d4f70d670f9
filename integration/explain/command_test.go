package explain

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// await waits for a state of the node's rules.
func await(n *testbed.Node, what string, reached func() bool) {
	n.Helper()
	for deadline := time.Now().Add(30 * time.Second); !reached(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("%s, and the rules are:\n%s", what, ruleset(n))
		}
	}
}

func startTrace(n *testbed.Node) *testbed.Process {
	n.Helper()
	process := n.Spawn([]string{testbed.Shim, "explain", "8080", "--wait", "5m"})
	await(n, "the trace did not start", func() bool { return strings.Contains(n.TrySh("nft list ruleset").Stdout, "nftrace") })
	return process
}

func TestTheTraceIsGoneHoweverExplainEnds(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		before := ruleset(n)
		for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGKILL} {
			process := startTrace(n)
			n.Must(syscall.Kill(process.PID(), signal))
			if reply := process.Wait(); reply.Exit == 0 {
				n.Errorf("after %s: %s", signal, reply)
			}
			await(n, fmt.Sprint("the trace outlasts ", signal), func() bool { return ruleset(n) == before })
		}
	})
}

func TestTheTraceDecidesNothingAndOutlastsARepair(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		webPod(n)
		process := startTrace(n)
		rules := strings.ReplaceAll(n.Sh("nft list ruleset"), "policy accept", "")
		n.Lacks(rules, "accept", "drop", "jump", "dnat ", "mark")
		n.Contains(rules, "dport 8080", "timeout 5m")

		n.Command("repair").OK()
		n.Client.Expect(webPort, "a:80")
		n.Contains(process.Wait().OK().Stdout, "Verdict: ok")
	})
}

// Before Linux 5.12 a table can have no owner, and a killed trace leaves one like this.
func TestRepairRemovesATraceThatHasExpired(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		running := fmt.Sprint("portmap_shim_trace_", time.Now().Add(time.Hour).UnixNano())
		n.Sh("nft add table inet portmap_shim_trace_1; nft add table inet " + running)
		n.Contains(n.Command("repair", "--dry-run").OK().Stdout, "would remove", "portmap_shim_trace_1")
		n.Command("repair").OK()
		testbed.Equal(n, "tables", n.Sh("nft list tables"), "table inet "+running+"\n")
	})
}

func TestAKernelWithoutNftablesIsSaidToRefuseTheTrace(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		webPod(n)
		n.Denying(testbed.NoNftables, func() {
			explain(n, "8080").says("ok")
			explain(n, "8080", "--wait", "1s").says("unknown", "refused the trace")
		})
	})
}

func TestBadUsageExitsTwoAndSaysWhy(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for args, message := range map[string]string{
			"":                                 "name one host port",
			"80 81":                            "name one host port",
			"0":                                "1 to 65535",
			"65536":                            "1 to 65535",
			"http":                             "1 to 65535",
			"80/icmp":                          "tcp, udp or sctp",
			"node1:80":                         "IP address",
			"2001:db8::1:80":                   "[2001:db8::1]:8080",
			"80 --wait 0":                      "above zero",
			"80 --wait 5":                      "--wait",
			"80 --from 10.0.0.0/8":             "one client",
			"192.0.2.1:80 --from 2001:db8::2 ": "other address family",
		} {
			reply := n.Command(append([]string{"explain"}, strings.Fields(args)...)...)
			testbed.Equal(n, "exit status for "+args, reply.Exit, 2)
			n.Contains(reply.Stderr, message)
		}
	})
}

func TestTheScreenFitsEightyColumnsAndEndsWithACommand(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh("iptables-nft -P FORWARD DROP")
		reply := n.TrySh(`NO_COLOR=1 script --quiet --return --command "stty columns 80; ` + testbed.Shim + ` explain 8080" /dev/null`)
		testbed.Equal(n, "exit status", reply.Exit, 1)
		lines := strings.Split(strings.TrimSpace(reply.Stdout), "\r\n")
		for _, line := range lines[:len(lines)-1] {
			if len(line) > 80 {
				n.Errorf("too long: %s", line)
			}
		}
		n.Contains(reply.Stdout, "FAIL policy", "Verdict: dropped", "\n    -P FORWARD DROP\r")
		n.Sh(lines[len(lines)-1])
		n.Client.Expect(webPort, "a:80")
	})
}
