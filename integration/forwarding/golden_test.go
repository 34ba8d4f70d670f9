package forwarding

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

var update = flag.Bool("update", false, "renew testdata/golden from the kernel")

// listing is the store as its own tools print it. Both modes of iptables give
// the same one, once the built-in chains and the empty tables are left out.
func listing(n *Node) string {
	n.Helper()
	if n.Store == Nftables {
		return n.Rules(Nftables)
	}
	var text string
	for _, command := range []string{"iptables", "ip6tables"} {
		for _, table := range []string{"raw", "nat"} {
			rules := n.Sh(fmt.Sprintf("%s -t %s -S | sed '/^-P /d'", strings.Replace(string(n.Store), "iptables", command, 1), table))
			if rules != "" {
				text += fmt.Sprintf("# %s -t %s -S\n%s", command, table, rules)
			}
		}
	}
	return text
}

func goldenRequests(n *Node, web *Pod) map[string][]Option {
	return map[string][]Option{
		"one-port":       with(Map(8080, 80)),
		"protocols":      with(Map(8080, 80), Map(5353, 53).UDP(), sctp(9000)),
		"dual-stack":     with(DualStack, Map(8080, 80)),
		"ipv6-only":      with(addresses("eth0", web.IPv6+"/64"), Map(8080, 80)),
		"range":          with(Map(20000, 5000).UDP().Run(16)),
		"scattered":      scattered(30000, 9),
		"host-ip":        with(DualStack, Map(8080, 80).On(NodeV4), Map(8081, 80).On(NodeV6)),
		"wildcards":      with(DualStack, Map(8080, 80).On("0.0.0.0"), Map(8081, 80).On("::")),
		"specific-first": with(Map(8080, 80), Map(8080, 81).On(NodeSecondV4)),
		"loopback":       with(Map(8080, 80).On(localhost)),
		"no-snat":        with(Config(`"snat": false`), Map(8080, 80)),
		"masq-all":       with(Config(`"masqAll": true`), Map(8080, 80)),
		"mark-bit":       with(Config(`"markMasqBit": 5`), Map(8080, 80)),
		"conditions":     with(conditions("conditionsV4", inSyntaxOf(n, "! -d ", "ip daddr != ")+NodeSecondV4), Map(8080, 80)),
		"long-name":      with(Config(`"name": "`+strings.Repeat("n", 300)+`"`), Map(8080, 80)),
		"point-to-point": with(addresses("eth0", web.IPv4+"/32"), Map(8080, 80)),
	}
}

func TestKernelHoldsTheGoldenRulesAndDelLeavesOnlySharedOnes(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		podsLines := regexp.MustCompile(`(?m)^.*(CNI-DN-|` + web.ID + `).*\n`)
		for name, request := range goldenRequests(n, web) {
			n.ReloadFirewall()
			n.Add(web, request...)
			got, path := listing(n), "testdata/golden/"+name+inSyntaxOf(n, ".iptables", ".nftables")
			if *update && n.Store != Legacy { // the two modes share a file
				n.Must(os.WriteFile(path, []byte(got), 0o644))
			}
			if !*update && got != readFile(n, path) {
				n.Errorf("%s differs; -update renews it. The kernel has:\n%s", path, got)
			}

			n.Del(web, request...)
			Equal(n, name+" after DEL", listing(n), podsLines.ReplaceAllString(got, ""))
		}
	})
}
