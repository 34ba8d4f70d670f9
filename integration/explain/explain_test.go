// Package explain breaks a host port for real, and has portmap-shim explain name the cause.
package explain

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

var (
	web     = testbed.Map(8080, 80)
	webPort = testbed.TCP(8080)
	named   = testbed.Env("CNI_ARGS", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=front")
)

type report struct {
	Steps   []struct{ Name, Status, Detail string }
	Verdict struct {
		Code, Evidence, Remedy string
		Rules, Commands        []string
	}

	node *testbed.Node
}

// decode also holds every run to its exit status.
func decode(n *testbed.Node, reply testbed.Reply) report {
	n.Helper()
	if reply.Stdout == "" {
		n.Fatal(reply)
	}
	r := testbed.Decode[report](n, reply.Stdout)
	r.node = n
	testbed.Equal(n, "exit status", reply.Exit, map[bool]int{false: 1}[r.Verdict.Code == "ok"])
	return r
}

func explain(n *testbed.Node, args ...string) report {
	n.Helper()
	return decode(n, n.Command(append([]string{"explain", "--json"}, args...)...))
}

// watchWhile runs explain with a trace while a client keeps trying, and sees that it leaves the rules as they were.
func watchWhile(n *testbed.Node, try func(), args ...string) report {
	n.Helper()
	before := ruleset(n)
	process := n.Spawn(append([]string{testbed.Shim, "explain", "--json", "--wait", "30s"}, args...))
	done := make(chan testbed.Reply)
	go func() { done <- process.Wait() }()
	for {
		try()
		select {
		case reply := <-done:
			testbed.Equal(n, "the rules after explain", ruleset(n), before)
			return decode(n, reply)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// watch has a client connect to the target, which explain is asked about by its port alone.
func watch(n *testbed.Node, client testbed.Place, target testbed.Target) report {
	n.Helper()
	return watchWhile(n, func() { client.Ask(target, 100*time.Millisecond) }, fmt.Sprintf("%d/%s", target.Port, target.Network))
}

// broken makes sure that the LAN client gets no answer, and has explain watch it try.
func broken(n *testbed.Node, target testbed.Target) report {
	n.Helper()
	n.Client.Expect(target, testbed.Nobody)
	return watch(n, n.Client, target)
}

func ruleset(n *testbed.Node) string {
	return n.Sh("nft --stateless list ruleset 2>/dev/null; cat /proc/net/ip*_tables_names") + n.Rules(testbed.Legacy)
}

// says wants the verdict, with a remedy, and with all the parts in its evidence.
func (r report) says(code string, parts ...string) report {
	r.node.Helper()
	if r.Verdict.Code != code || r.Verdict.Remedy == "" {
		r.node.Fatalf("want the verdict %s, got %+v\nafter %+v", code, r.Verdict, r.Steps)
	}
	r.node.Contains(r.Verdict.Evidence, parts...)
	return r
}

// blames wants the verdict, and that one rule.
func (r report) blames(code, rule string, parts ...string) {
	r.node.Helper()
	r.says(code, parts...)
	testbed.Equal(r.node, "the rule", strings.Join(r.Verdict.Rules, "\n"), rule)
}

// follow pastes the remedy's commands into a shell.
func (r report) follow() {
	r.node.Helper()
	if len(r.Verdict.Commands) == 0 {
		r.node.Fatalf("no command in %+v", r.Verdict)
	}
	// The node's /usr/sbin is hidden, and sysctl with it.
	r.node.WriteFile("/opt/sbin/sysctl", "#!/bin/sh\necho ${2#*=} >/proc/sys/$(echo ${2%=*} | tr ./ /.)\n", 0o755)
	r.node.Sh("PATH=$PATH:/opt/sbin:" + testbed.ProductDir + "\n" + strings.Join(r.Verdict.Commands, "\n"))
}

// cures wants the remedy to make the port work.
func (r report) cures(target testbed.Target) {
	r.node.Helper()
	r.follow()
	r.node.Client.Expect(target, "a:80")
}

// webPod starts pod "a", with host port 8080 for TCP and UDP in both families.
func webPod(n *testbed.Node, options ...testbed.Option) *testbed.Pod {
	n.Helper()
	pod := n.Pod("a")
	n.Add(pod, append(options, web, web.UDP(), testbed.DualStack, named)...)
	return pod
}

func allTargets() []testbed.Target {
	return []testbed.Target{webPort, webPort.At(testbed.NodeV6), testbed.UDP(8080), testbed.UDP(8080).At(testbed.NodeV6)}
}

// iptablesFor names the iptables of the node's mode for a target's family.
func iptablesFor(n *testbed.Node, target testbed.Target) string {
	command := "iptables-nft"
	if n.Store == testbed.Legacy {
		command = "iptables-legacy"
	}
	if netip.MustParseAddr(target.Address).Is6() {
		return strings.Replace(command, "ip", "ip6", 1)
	}
	return command
}

var bothModes = []testbed.Store{testbed.Legacy, testbed.IptablesNFT}
