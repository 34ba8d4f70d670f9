package forwarding

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// damage is an edit to the saved rules, as a sed script, and what CHECK says of it.
type damage struct{ edit, complaint string }

var iptablesDamage = []damage{
	{`/CNI-DN-/d`, "are missing"},
	{`/-A CNI-HOSTPORT-DNAT -p udp/d`, "5353/udp is missing"},
	{`/--dport 8080 -j DNAT/d`, "8080/tcp is missing"},
	{`s/10.88.0.2:80/10.88.0.9:80/`, "goes to 10.88.0.9:80"},
	{`s/10.88.0.2:80/10.88.0.2:81/`, "goes to 10.88.0.2:81"},
	{`s/-d 192.0.2.1.32//`, "open on every address"},
	{`/-s 127.0.0.1.*SETMARK/d`, "not masqueraded"},
	{`/-s 10.88.0.0.*SETMARK/d`, "not masqueraded"},
	{`/-A PREROUTING.*CNI-HOSTPORT-DNAT/d`, "PREROUTING"},
	{`/-A OUTPUT/d`, "OUTPUT"},
	{`/-A POSTROUTING/d`, "POSTROUTING"},
	{`/-j MASQUERADE/d`, "CNI-HOSTPORT-MASQ"},
	{`/-j MARK/d`, "CNI-HOSTPORT-SETMARK"},
}

var nftablesDamage = []damage{
	{`/comment/d`, "are missing"},
	{`/udp.*dnat/d`, "5353/udp is missing"},
	{`s/8080 : 80, //`, "8080/tcp is missing"},
	{`s/dnat to 10.88.0.2/dnat to 10.88.0.9/`, "goes to 10.88.0.9:53"},
	{`s/8080 : 80/8080 : 81/`, "goes to 10.88.0.2:81"},
	{`s/ip daddr 192.0.2.1//`, "open on every address"},
	{`/udp/s/ct label set 113//`, "not masqueraded"},
	{`/label set 113 comment/d`, "not masqueraded"},
	{`/masquerade comment/d`, "not masqueraded"},
	{`/saddr 127.0.0.1.*masquerade/d`, "not masqueraded"},
	{`/jump hostports_all/d`, "prerouting"},
	{`/jump hostports$/d`, "hostports_all"},
}

func TestCheckNamesEachKindOfDamageAndAddMendsIt(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web"), and(scattered(30000, 8), Map(8080, 80), Map(5353, 53).UDP().On(NodeV4))
		kinds := iptablesDamage
		if n.Store == Nftables {
			kinds = nftablesDamage
		}
		n.Add(web, request...)
		for _, d := range kinds {
			saveAndLoad(n, d.edit)
			n.Call(Check, web, request...).Refused(999, "stale-state", web.ID, d.complaint)

			n.Add(web, request...)
			n.Call(Check, web, request...).OK()
		}
	})
}

func TestCheckComparesWithTheRequest(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(8080, 80), Map(8081, 80))
		before := n.Rules()
		both := with(Map(8080, 80), Map(8081, 80))

		for complaint, request := range map[string][]Option{
			"8081/tcp is not in the request": with(Map(8080, 80)),
			"8082/tcp is missing":            and(both, Map(8082, 80)),
			"IPv6":                           and(both, DualStack),
			"not masqueraded":                and(both, Config(`"masqAll": true`)),
			"conditionsV4 is not applied":    and(both, conditions("conditionsV4", inSyntaxOf(n, "-s ", "ip saddr ")+ClientV4)),
			"network other":                  and(both, Config(`"name": "other"`)),
		} {
			n.Call(Check, web, request...).Refused(999, complaint)
		}
		Equal(n, "rules after CHECK", n.Rules(), before)
	})
}

func TestCheckNoticesThatTheConditionsHaveChanged(t *testing.T) {
	Each(t, func(n *Node) {
		from := func(address string) Option {
			return conditions("conditionsV4", inSyntaxOf(n, "-s ", "ip saddr ")+address)
		}
		web := n.Pod("web")
		n.Add(web, Map(8080, 80), from(ClientV4))

		n.Call(Check, web, Map(8080, 80), from(ClientV4)).OK()
		n.Call(Check, web, Map(8080, 80), from("198.51.100.1")).Refused(999, "written with conditionsV4", ClientV4)
		n.Call(Check, web, Map(8080, 80)).Refused(999, "written with conditionsV4", ClientV4)

		n.Sh("rm -r " + DataDir)
		n.Call(Check, web, Map(8080, 80), from(ClientV4)).OK()
	})
}

func TestCheckAndRepairAcceptConditionsThatLetEveryPacketPass(t *testing.T) {
	Each(t, func(n *Node) {
		lists := []string{
			"-s 0/0", "-d 0.0.0.0/0.0.0.0", "-i +", "-m comment --comment note", "-m tcp", "-m tcp --sport 0:65535", "-4",
			"-m conntrack --ctstate NEW", "-m addrtype --dst-type LOCAL", "-m mark --mark 0/0",
		}
		if n.Store == Nftables {
			lists = []string{
				"counter", "counter packets 0 bytes 0", "counter counter", "log", "ip saddr 0.0.0.0/0", `iifname "lan*"`, "meta l4proto tcp",
				"ip protocol tcp", "tcp dport 8080", "tcp dport 0-65535", "tcp dport > 0", "meta mark & 0 == 0",
			}
		}
		web := n.Pod("web")
		for _, list := range lists {
			request := with(Map(8080, 80), conditions("conditionsV4", list))
			n.Add(web, request...)
			if reply := n.Call(Check, web, request...); reply.Exit != 0 {
				n.Errorf("CHECK with %q: %s", list, reply.Stdout)
			}
			Equal(n, "repair with "+list, n.Command("repair").OK().Stdout, "Nothing needs repair.\n")
		}
	})
}
