//go:build matrix

package kernel

import (
	"regexp"
	"slices"
	"strings"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// The CNI error codes that the stories meet.
const (
	notAvailable = 50
	internal     = 999
)

const confDir = "/run/net.d"

var port80 = Map(8080, 80)

// pinned are the keys that allow no other store.
var pinned = map[Store]string{
	Legacy:      `"backend": "iptables", "iptablesMode": "legacy"`,
	IptablesNFT: `"backend": "iptables", "iptablesMode": "nft"`,
	Nftables:    `"backend": "nftables"`,
}

// network writes a conflist with the keys for doctor, and returns them for calls.
func network(n *Node, keys ...string) Option {
	n.Helper()
	members := strings.Join(append(keys, `"capabilities": {"portMappings": true}`), ", ")
	n.WriteFile(confDir+"/10-pods.conflist", `{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "portmap-shim", `+members+`}]}`, 0o644)
	return Config(members)
}

// doctor returns the text of its findings of one severity.
func doctor(n *Node, severity string) (findings string) {
	n.Helper()
	type finding struct{ Code, Severity, Evidence, Remedy string }
	reply := n.Command("doctor", "--json", "--conf-dir", confDir, "--bin-dir", ProductDir)
	for _, f := range Decode[struct{ Findings []finding }](n, reply.Stdout).Findings {
		if f.Severity == severity || severity == "" {
			findings += f.Code + ": " + f.Evidence + "; " + f.Remedy + "\n"
		}
	}
	return findings
}

// quoted is iptables' own banner and stderr in a message, which may mention any module.
var quoted = regexp.MustCompile(`stderr "(\\.|[^"\\])*"|\(nf_tables\)`)

// expectNamed wants a message to name the module, and no other.
func expectNamed(n *Node, who, message, module string) {
	n.Helper()
	named := netfilterModule.FindAllString(quoted.ReplaceAllString(message, ""), -1)
	if !slices.Equal(slices.Compact(named), []string{module}) {
		n.Errorf("%s should name %s alone, and says: %s", who, module, message)
	}
}

// expectRefusal wants ADD, STATUS and doctor to agree that one module is
// missing, and DEL to succeed. It returns all that they said.
func expectRefusal(n *Node, pod *Pod, keys Option, module string) string {
	n.Helper()
	said := doctor(n, "error")
	expectNamed(n, "doctor", said, module)
	said += expectFailure(n, "STATUS", n.Call(Status, nil, keys), notAvailable, module)
	said += expectFailure(n, "ADD", n.Call(Add, pod, keys, port80), internal, module)
	n.Del(pod, keys, port80)
	return said
}

func expectFailure(n *Node, verb string, reply Reply, code uint, module string) string {
	n.Helper()
	if reply.Exit == 0 {
		n.Errorf("%s succeeds without %s", verb, module)
		return ""
	}
	failure := Decode[CNIError](n, reply.Stdout)
	if failure.Code != code || !strings.HasPrefix(failure.Msg, "kernel-unsupported: ") {
		n.Errorf("%s should fail with code %d and kernel-unsupported: %+v", verb, code, failure)
	}
	expectNamed(n, verb, failure.Msg, module)
	return failure.Msg
}
