package forwarding

import (
	"fmt"
	"os"
	"strings"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// iptablesStores are for stories about a key or a tool that only iptables has.
var iptablesStores = []Store{Legacy, IptablesNFT}

const localhost = "127.0.0.1"

// with lets a story send one request to several verbs.
func with(options ...Option) []Option { return options }

func and(options []Option, more ...Option) []Option {
	return append(with(more...), options...)
}

// addresses is a prevResult that gives a pod's interface these prefixes.
func addresses(link string, prefixes ...string) Option {
	var ips []string
	for _, prefix := range prefixes {
		ips = append(ips, fmt.Sprintf(`{"interface": 0, "address": %q}`, prefix))
	}
	return Config(fmt.Sprintf(`"prevResult": {"cniVersion": "1.1.0", "interfaces": [{"name": %q, "sandbox": "/run/netns/pod"}], "ips": [%s]}`,
		link, strings.Join(ips, ", ")))
}

// scattered maps count TCP ports, no two of them adjacent, to port 80.
func scattered(first, count int) (ports []Option) {
	for i := range count {
		ports = append(ports, Map(first+2*i, 80))
	}
	return ports
}

// sctp maps a host port to port 90.
func sctp(host int) Port { return Port{Host: host, Container: 90, Protocol: "sctp"} }

// inSyntaxOf picks the text that is in the language of the story's store.
func inSyntaxOf(n *Node, iptables, nftables string) string {
	if n.Store == Nftables {
		return nftables
	}
	return iptables
}

func readFile(n *Node, path string) string {
	n.Helper()
	text, err := os.ReadFile(path)
	n.Must(err)
	return string(text)
}

// expectGone fails the story if any store has a rule or a chain of the pod's,
// which must have been the last on the node.
func expectGone(n *Node, pod *Pod) {
	n.Helper()
	if rules := n.Rules(); pod.NamedIn(rules) || strings.Contains(rules, "CNI-DN-") {
		n.Errorf("%s has left rules:\n%.4000s", pod.Name, rules)
	}
}

// routeLANToPods lets the client and the pods reach each other without NAT.
func routeLANToPods(n *Node) {
	n.Helper()
	n.Sh("ip -netns lan route add 10.88.0.0/16 via " + NodeV4 + "; ip -netns lan route add fd00:88::/64 via " + NodeV6)
}
