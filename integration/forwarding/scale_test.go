package forwarding

import (
	"fmt"
	"os"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

const mebibyte = 1 << 20

// inUserNamespace is true for an ordinary user, whose netlink messages are
// bounded by net.core.wmem_max.
func inUserNamespace() bool {
	uids, _ := os.ReadFile("/proc/self/uid_map")
	return !strings.Contains(string(uids), "4294967295")
}

// addLarge reports whether the ADD went through. Only the limit of a user
// namespace may stop it, and then it must say so and leave nothing.
func addLarge(n *Node, pod *Pod, request ...Option) (reply Reply, added bool) {
	n.Helper()
	if reply = n.Call(Add, pod, request...); reply.Exit != 0 && inUserNamespace() {
		reply.Refused(999, "permission-denied", "wmem_max")
		expectGone(n, pod)
		return reply, false
	}
	return reply.OK(), true
}

func expectPeakUnder(n *Node, limit int64, replies ...Reply) {
	n.Helper()
	for _, reply := range replies {
		if reply.PeakBytes >= limit {
			n.Errorf("%d MiB at the peak, want under %d: %s", reply.PeakBytes/mebibyte, limit/mebibyte, reply)
		}
	}
}

func TestOnePortTakesUnder20MiB(t *testing.T) {
	Each(t, func(n *Node) {
		web, port := n.Pod("web"), Map(8080, 80)
		expectPeakUnder(n, 20*mebibyte, n.Add(web, port), n.Call(Check, web, port).OK(), n.Del(web, port))
	})
}

func TestTenThousandPortsWorkInUnder100MiB(t *testing.T) {
	Each(t, func(n *Node) {
		web, ports := n.Pod("web", 20000, 29999), Map(10000, 20000).UDP().Run(10000)
		add, added := addLarge(n, web, ports)
		if !added {
			return
		}
		n.Client.Expect(UDP(10000), "web:20000")
		web.Expect(UDP(19999), "web:29999")
		n.Client.Expect(UDP(20000), Nobody)

		expectPeakUnder(n, 100*mebibyte, add, n.Call(Check, web, ports).OK(), n.Del(web, ports))
		expectGone(n, web)
	})
}

func TestEveryPortThereIsCanBeMapped(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		// The limits are lifted because this is no test of speed.
		web, request := n.Pod("web", 1, 32768, 65535), with(Map(1, 1).Run(65535), Map(1, 1).UDP().Run(65535), Config(`"timeout": "4m", "teardownTimeout": "4m"`))
		if _, added := addLarge(n, web, request...); !added {
			return
		}
		Equal(n, "rules in iptables", n.Holds(web, Legacy), false)
		n.Client.Expect(UDP(1), "web:1")
		n.Client.Expect(TCP(32768), "web:32768")
		n.Self.Expect(TCP(65535).At(localhost), "web:65535")
		n.Call(Check, web, request...).OK()

		n.Del(web, request...)
		expectGone(n, web)
	})
}

func TestAPodThatDelCouldNotRemoveIsRefused(t *testing.T) {
	On(t, IptablesNFT, func(n *Node) {
		web := n.Pod("web")
		var everywhere []Option
		for i := range 1025 {
			everywhere = append(everywhere, Map(80, 80).On(fmt.Sprintf("198.18.%d.%d", i/256, i%256)))
		}
		for limit, request := range map[string][]Option{
			"131070": with(Map(1, 1).Run(65535), Map(1, 1).UDP().Run(65535), sctp(1)),
			"16384":  with(Map(1, 1).Run(16385), Config(`"backend": "iptables"`)),
			"1024":   everywhere,
		} {
			refusal := n.Call(Add, web, request...)
			refusal.Refused(7, "portMappings", limit)
			expectPeakUnder(n, 200*mebibyte, refusal)
			expectGone(n, web)
		}
	})
}

// Scattered ports fill several sets, and with conditions several of nft's arguments.
func TestThousandsOfScatteredPortsWork(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web := n.Pod("web")
		for _, request := range [][]Option{scattered(10000, 5000), and(scattered(10000, 5000), conditions("conditionsV4", "ip daddr "+NodeV4))} {
			if _, added := addLarge(n, web, request...); !added {
				continue
			}
			for _, port := range []int{10000, 11022, 11024, 19998} {
				Equal(n, "hairpin", web.SeenAs(TCP(port)), GatewayV4)
				n.Client.Expect(TCP(port+1), Nobody)
			}
			n.Call(Check, web, request...).OK()
			n.Del(web)
			expectGone(n, web)
		}
	})
}

// In iptables, this many mappings share their mark rules.
func TestThousandsOfMixedMappingsBehaveAsAFewDo(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web", 80, 81)
		var request []Option
		for port := 10000; port < 11500; port += 2 {
			request = append(request, Map(port, 80), Map(port, 80).UDP(), Map(port, 81).On(NodeSecondV4))
		}
		if _, added := addLarge(n, web, request...); !added {
			return
		}
		for _, port := range []int{10000, 10028, 10030, 11498} {
			n.Client.Expect(TCP(port), "web:80")
			web.Expect(TCP(port).At(NodeSecondV4), "web:81")
			Equal(n, "hairpin", web.SeenAs(UDP(port)), GatewayV4)
			Equal(n, "LAN", n.Client.SeenAs(UDP(port)), ClientV4)
		}
		n.Call(Check, web, request...).OK()
		n.Call(Check, web, and(request, Config(`"masqAll": true`))...).Refused(999, "not masqueraded")

		n.Del(web, Stock, Map(10000, 80))
		expectGone(n, web)
	})
}

func TestMorePortsThanNftCanTakeWithConditionsAreRefused(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web := n.Pod("web")
		// The stack's limit sets that of a program's arguments.
		n.Call(Add, web, Via("prlimit", "--stack=1048576"), conditions("conditionsV4", "ip daddr "+NodeV4), Map(10000, 10000).Run(30000)).
			Refused(7, "portMappings", "conditions")
		expectGone(n, web)
	})
}
