package forwarding

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// conditions splits the text at its spaces; an underscore is a space within a word.
func conditions(key, text string) Option {
	words := strings.Fields(text)
	for i, word := range words {
		words[i] = strings.ReplaceAll(word, "_", " ")
	}
	list, _ := json.Marshal(words)
	return Config(fmt.Sprintf("%q: %s", key, list))
}

func TestConditionsBindTheirOwnNetworkAndFamily(t *testing.T) {
	Each(t, func(n *Node) {
		before, web, after := n.Pod("before"), n.Pod("web"), n.Pod("after")
		request := with(DualStack, Config(`"name": "narrow"`), Map(8080, 80),
			conditions("conditionsV4", inSyntaxOf(n, "! -d ", "ip daddr != ")+NodeSecondV4),
			conditions("conditionsV6", inSyntaxOf(n, "! -s ", "ip6 saddr != ")+ClientV6))
		n.Add(before, DualStack, Map(7070, 80))
		n.Add(web, request...)
		n.Add(after, DualStack, Map(9090, 80))

		n.Client.Expect(TCP(8080), "web:80")
		n.Self.Expect(TCP(8080).At(NodeV6), "web:80")
		for _, address := range []string{NodeSecondV4, NodeV6} {
			n.Client.Expect(TCP(8080).At(address), Nobody)
			n.Client.Expect(TCP(7070).At(address), "before:80")
			n.Client.Expect(TCP(9090).At(address), "after:80")
		}
		n.Call(Check, web, request...).OK()

		n.Del(web, Config(`"name": "narrow"`))
		Equal(n, "rules after a DEL that names no conditions", n.Holds(web), false)
		n.Client.Expect(TCP(7070), "before:80")
	})
}

func TestEachKindOfMatchCanBeAddedCheckedReplacedAndRemoved(t *testing.T) {
	Each(t, func(n *Node) {
		matches := []string{
			"-s " + ClientV4, "-s 192.0.2.0/24,198.51.100.0/24", "-s 0.0.0.0/0", "-d " + NodeV4, "-i lan+", "! -i br0", "! -f",
			"-m addrtype --dst-type LOCAL", "-m conntrack --ctstate NEW", "-m mark ! --mark 0x10/0x10",
			"-m tcp ! --dport 22", "-m tcp --sport 1024:65535", "-m multiport ! --dports 22,23",
			`-m comment --comment it's_"a"_\_b`, "-m limit --limit 1000/s --limit-burst 1000",
		}
		if n.Store == Nftables {
			matches = []string{
				"ip saddr " + ClientV4, "ip saddr { 192.0.2.0/24, 198.51.100.0/24 }", "ip saddr 0.0.0.0/0", "ip daddr " + NodeV4,
				"ip_daddr_!=_" + NodeSecondV4, `iifname "lan*"`, `iifname != "drop"`, "fib daddr type local", "ct state new",
				"ct status ! dnat", "meta mark & 0x10 == 0", "tcp dport != 22", "tcp dport { 8080, 8081, 8083 }", "tcp dport 1024-65535",
				"tcp sport != 1", "ip protocol tcp", "meta l4proto tcp", "limit rate 1000/second",
			}
		}
		web := n.Pod("web")
		for _, match := range matches {
			request := with(conditions("conditionsV4", match), Map(8080, 80).On(NodeV4), Map(8081, 80).On(NodeV4), Map(8083, 80).On(NodeV4))
			n.Add(web, request...)
			Equal(n, "source address with "+match, n.Client.SeenAs(TCP(8083)), ClientV4)
			if reply := n.Call(Check, web, request...); reply.Exit != 0 {
				n.Errorf("with %s: %s", match, reply)
			}
		}
		Equal(n, "warnings", n.Del(web).Stderr, "")
		expectGone(n, web)
	})
}

func TestConditionsInNftSyntaxChooseNftables(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, conditions("conditionsV4", "ip daddr "+NodeV4), Map(8080, 80))
		Equal(n, "rules in nftables", n.Holds(web, Nftables), true)

		n.Install(LegacyOnly)
		n.Del(web)
		expectGone(n, web)
		n.Call(Add, web, conditions("conditionsV4", "ip daddr "+NodeV4), Map(8080, 80)).Refused(999, "binary-missing", "nft")
	})
}

func TestConditionsCanDoNothingButMatch(t *testing.T) {
	Each(t, func(n *Node) {
		notMatches := []string{
			"-j ACCEPT", "--jump=ACCEPT", "--ju ACCEPT", "-jACCEPT", "-g OUTPUT", "-s 192.0.2.2 -t filter", "-s 192.0.2.2 -F",
			"--modprobe=/bin/false", "-M /bin/false", "-c 1 1", "-s 192.0.2.2_-j_ACCEPT", `-s 192.0.2.2"_-j_"ACCEPT`,
			"-m comment --comment", "-m nonesuch", "-s 192.0.2.2/33", "-6", "--ipv6", "-p tcp", "-m udp --dport 53",
		}
		if n.Store == Nftables {
			notMatches = []string{
				"accept", "tcp dport 80drop", "jump hostports", "meta mark set 1", "log drop", "notrack", "ip saddr vmap { 192.0.2.2 : accept }",
				"ip saddr 192.0.2.2 ; flush ruleset", "ip saddr 192.0.2.2 #", "ip saddr 192.0.2.2 }", `iifname "lan0`, "ip saddr $x",
				"ct status new dnat 192.0.2.2", "ct status dnat snat 192.0.2.2", "ip saddr", "udp dport 53", "nonesuch",
			}
		}
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))
		before := n.Rules()

		for _, text := range notMatches {
			n.Call(Add, web, conditions("conditionsV4", text), Map(9090, 80)).Refused(7, "conditionsV4")
		}
		Equal(n, "rules", n.Rules(), before)
	})
}
