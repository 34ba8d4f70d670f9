// Package traffic tests the cases in which the plugin's records and the packets could disagree.
package traffic

import (
	"fmt"
	"strings"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

var (
	web = Map(8080, 80)
	dns = Map(8080, 80).UDP()
	// nodeAddresses has one of each family.
	nodeAddresses = []string{NodeV4, NodeV6}
)

func repair(n *Node, flags ...string) string {
	n.Helper()
	return n.Command(append([]string{"repair"}, flags...)...).OK().Stdout
}

// states lists "port state" for each IPv4 mapping.
func states(n *Node, flags ...string) string {
	n.Helper()
	var lines []string
	for _, row := range Decode[[]struct {
		HostIP, State string
		HostPort      int
	}](n, n.Command(append([]string{"list", "--json"}, flags...)...).OK().Stdout) {
		if row.HostIP == "0.0.0.0" {
			lines = append(lines, fmt.Sprint(row.HostPort, " ", row.State))
		}
	}
	return strings.Join(lines, ", ")
}

// expectWeb asks port 8080 from the LAN, in both families.
func expectWeb(n *Node, want string) {
	n.Helper()
	for _, address := range nodeAddresses {
		n.Client.Expect(TCP(8080).At(address), want)
	}
}

// saveRules returns a function that loads the rules as they are now.
func saveRules(n *Node) (load func()) {
	n.Helper()
	if n.Store == Nftables {
		saved := n.Sh("echo flush ruleset; nft list ruleset")
		return func() { n.Exec([]string{ToolDir + "/nft", "-f", "-"}, Stdin(saved)).OK() }
	}
	tools := []string{string(n.Store), strings.Replace(string(n.Store), "ip", "ip6", 1)}
	saved := []string{n.Sh(tools[0] + "-save"), n.Sh(tools[1] + "-save")}
	return func() {
		for i, tool := range tools {
			n.Exec([]string{ToolDir + "/" + tool + "-restore"}, Stdin(saved[i])).OK()
		}
	}
}
