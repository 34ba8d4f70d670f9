// Package operating tests doctor, list and repair as an operator runs them.
package operating

import (
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	confDir = "/run/net.d"
	binDirs = testbed.ProductDir + "," + testbed.PeerDir
	shim    = `{"type": "portmap-shim", "capabilities": {"portMappings": true}}`
)

var (
	web     = testbed.Map(8080, 80)
	webPort = testbed.TCP(8080)
	named   = testbed.Env("CNI_ARGS", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=front")
)

func writeConflist(n *testbed.Node, plugins ...string) {
	n.WriteFile(confDir+"/10-pods.conflist", `{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "loopback"}, `+strings.Join(plugins, ", ")+`]}`, 0o644)
}

// shimWith is our plugin's entry, with more keys.
func shimWith(members string) string { return strings.TrimSuffix(shim, "}") + ", " + members + "}" }

type finding struct{ Code, Severity, Evidence, Remedy string }

type report struct {
	Mode, Reason string
	Candidates   []struct{ Namespace, Path, Version, Mode, Verdict string }
	BackEnds     []struct{ Network, Store, Reason string }
	Findings     []finding

	node *testbed.Node
}

// doctor also holds every run to its exit status.
func doctor(n *testbed.Node, options ...testbed.Option) report {
	n.Helper()
	reply := n.Exec([]string{testbed.Shim, "doctor", "--json", "--conf-dir", confDir, "--bin-dir", binDirs}, options...)
	r := testbed.Decode[report](n, reply.Stdout)
	r.node = n
	hasErrors := slices.ContainsFunc(r.Findings, func(f finding) bool { return f.Severity == "error" })
	testbed.Equal(n, "exit status", reply.Exit, map[bool]int{true: 1}[hasErrors])
	return r
}

// finds wants a finding that has a remedy, and all the parts in its text.
func (r report) finds(severity, code string, parts ...string) {
	r.node.Helper()
	if !slices.ContainsFunc(r.Findings, func(f finding) bool {
		lacks := func(part string) bool { return !strings.Contains(f.Evidence+" "+f.Remedy, part) }
		return f.Code == code && f.Severity == severity && f.Remedy != "" && !slices.ContainsFunc(parts, lacks)
	}) {
		r.node.Errorf("no %s %s with %q among %+v", severity, code, parts, r.Findings)
	}
}

func (r report) lacks(codes ...string) {
	r.node.Helper()
	for _, f := range r.Findings {
		if slices.Contains(codes, f.Code) {
			r.node.Errorf("unwanted finding %+v", f)
		}
	}
}

func repair(n *testbed.Node, flags ...string) testbed.Reply {
	n.Helper()
	return n.Command(append([]string{"repair", "--conf-dir", confDir}, flags...)...)
}

// leavePending deletes a pod while no iptables works, on a legacy node, and leaves iptables broken.
func leavePending(n *testbed.Node, pod *testbed.Pod, options ...testbed.Option) {
	n.Helper()
	n.Add(pod, append(options, web, named)...)
	n.Install(testbed.Broken)
	n.Del(pod, append(options, web, named)...)
}

// rewriteRecords runs a sed command on every record.
func rewriteRecords(n *testbed.Node, command string) {
	n.Helper()
	n.Sh(`sed -i -E '` + command + `' ` + testbed.DataDir + `/records/*.json`)
}

const fromAnotherBoot = `s/"boot":"[^"]*"/"boot":"00000000-0000-0000-0000-000000000000"/`

// everything is all that a command could change.
func everything(n *testbed.Node) string {
	n.Helper()
	return n.Sh(`nft -s list ruleset 2>/dev/null; cat /proc/net/ip*_tables_names
		find /var/lib /var/log /opt /run/portmap-shim -printf '%p %s %T@\n' 2>/dev/null | sort`) + n.Rules()
}
