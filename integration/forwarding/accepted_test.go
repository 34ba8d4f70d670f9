package forwarding

import (
	"debug/buildinfo"
	"fmt"
	"strings"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func overProtocol(protocol string) string {
	return fmt.Sprintf(`"runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": %q}]}`, protocol)
}

// oddMembers end a request that maps port 8080, and may repeat its keys.
var (
	oddMembers = []string{
		`"RuntimeConfig": {"bandwidth": {}}`, `"runtimeConfig": {}`, `"runtimeConfig": null`, `"name": null, "cniVersion": null`,
		`"runtimeconfig": {"portMappings": [{"hostPort": 8080, "HostPort": null, "containerPort": 80, "protocol": "tcp"}]}`,
		`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "::ffff:POD/112"}]}`,
	}
	oddIptablesMembers = []string{
		overProtocol("6"), overProtocol("0x6"), overProtocol("06"),
		`"snat": false, "externalSetMarkChain": ""`, `"snat": false, "externalSetMarkChain": "ABSENT"`, `"externalSetMarkChain": "my:mark+"`,
		`"conditionsV4": ["-4"]`, `"conditionsV4": ["--ipv4", "-s", "192.0.2.0/24"], "conditionsV6": ["-6"]`, `"conditionsV4": ["-v"]`,
		`"conditionsV4": ["-m", "recent", "--set", "--name", "seen"]`, `"conditionsV4": ["--match=recent", "--name", "seen", "--set"]`,
		`"conditionsV4": ["-m", "comment", "--comment", ""]`, `"conditionsV4": ["-m", "comment", "--comment", "a\tb"]`,
		`"conditionsV4": ["-m", "comment", "--comment", "-j"]`, `"conditionsV4": ["-m", "comment", "--comment", "--- the LAN"]`,
		`"conditionsV4": ["-s", "192.0.2.0/24,10.0.0.0/8"]`,
		`"conditionsV4": ["-t", "nat"]`, `"conditionsV4": ["-w"]`, `"conditionsV4": ["-W", "1000"]`, `"conditionsV4": ["-m", "tcp", "--syn"]`, `"conditionsV4": ["--syn"]`,
	}
	oddNftMembers = []string{
		overProtocol("tcp "), `"conditionsV4": ["log"]`, `"conditionsV4": ["counter", "log", "prefix", "\"new; #1 \"", "level", "info"]`,
		`"conditionsV4": [""]`, `"conditionsV4": ["", "ip\tsaddr", "", "192.0.2.0/24"]`,
		`"conditionsV4": ["add @seen { ip saddr }"]`, `"conditionsV4": ["update @seen { ip saddr }"]`,
		`"conditionsV4": ["ip saddr != {", ` + manyAddresses(500) + `, "}"]`,
	}
)

func manyAddresses(count int) string {
	var words []string
	for i := range count {
		words = append(words, fmt.Sprintf(`"198.18.%d.%d,"`, i/250, i%250))
	}
	return strings.Join(words, ", ")
}

func TestOddRequestsThatCarryTrafficUnderStockDoUnderUs(t *testing.T) {
	Each(t, func(n *Node) {
		web, backend, odd := n.Pod("web"), "iptables", oddIptablesMembers
		if n.Store == Nftables {
			backend, odd = "nftables", oddNftMembers
			n.Sh(`nft 'table ip cni_hostport { set seen { type ipv4_addr; flags dynamic; }; }'`)
		} else {
			n.Sh(string(n.Store) + " -t nat -N my:mark+")
		}
		for _, members := range append(odd, oddMembers...) {
			request := Stdin(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "pods", "backend": %q, %s, "prevResult": %s, %s}`,
				backend, overProtocol("tcp"), resultIn("1.1.0", web), strings.ReplaceAll(members, "POD", fmt.Sprint(web.IPv4))))
			for _, plugin := range []Option{Plugin(Shim), Stock} {
				reply := n.Add(web, request, plugin)
				if answer, _ := n.Client.Ask(TCP(8080), 5*time.Second); answer != "web:80" {
					n.Errorf("with %.100s, %q answered after %s", members, answer, reply)
				}
				n.Call(Check, web, request, plugin).OK()
				if reply = n.Del(web, request); n.Holds(web, n.Store) {
					n.Fatalf("with %.100s, rules are left after %s%s", members, reply, n.Rules(n.Store))
				}
			}
		}
	})
}

func TestWithNoArgumentsUnderStocksNameTheBannerIsStocks(t *testing.T) {
	Run(t, func(n *Node) {
		n.Sh("ln -s " + Shim + " /run/portmap")
		build, err := buildinfo.ReadFile(StockPortmap)
		n.Must(err)
		stocks := strings.Replace(n.Exec([]string{StockPortmap}).OK().Stderr, "version unknown", build.Main.Version, 1)

		Equal(n, "the banner", n.Exec([]string{"/run/portmap"}).OK().Stderr, stocks)
		n.Contains(n.Exec([]string{"/run/portmap", "version"}).OK().Stdout, "portmap-shim ")
	})
}
