package explain

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// change is a fault, or a harmless change, that a script makes to a node whose pod "a" has host port 8080.
//
// Its texts may have these words, which stand for what the seed has chosen: $T (the node's iptables), $IP (the ip
// command), $L3 (nft's word for the family), $PROTO, and the addresses $POD, $SUBNET, $NODE, $CLIENT and $FAR.
type change struct {
	name string
	// stores each get a run. With none, the seed picks one.
	stores []testbed.Store
	// protocol and family are picked by the seed unless they are set.
	protocol string
	family   int
	config   string
	// prepare comes before the script.
	prepare func(*scene)
	script  string

	// code is the verdict; empty for a harmless change.
	code     string
	evidence []string
	rule     string
	// manual is true if the remedy has no commands.
	manual bool
	// untraced is true if explain gives the same verdict without --wait, and finding is doctor's error, if any.
	untraced bool
	finding  string
}

func words(parts ...string) []string { return parts }

// farClient is beyond the LAN's router, to which the node's default route leads.
const farClient = `$IP -n lan address add $FAR dev eth0 nodad; $IP -n lan route add $NODE dev eth0 src $FAR
	$IP route add default via $CLIENT
`

// tunnel is a link that is up and leads nowhere.
const tunnel = `ip netns add void; ip link add vpn0 up arp off type veth peer end netns void; ip -n void link set end up
`

// secondUplink makes the client one that comes in by wan0, while the default route leads to the LAN.
func secondUplink(s *scene) {
	s.client = s.BarePod("wan").Place
	s.Sh(`ip link add wan0 up type veth peer eth0 netns wan; ip -n wan link set eth0 up
		ip address add 198.51.100.1/24 dev wan0; ip -n wan address add 198.51.100.2/24 dev eth0
		ip address add 2001:db8:1::1/64 dev wan0 nodad; ip -n wan address add 2001:db8:1::2/64 dev eth0 nodad
		echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter`)
	s.target.Address = s.pick("198.51.100.1", "2001:db8:1::1")
	s.sh(`$IP -n wan address add $FAR dev eth0 nodad; $IP -n wan route add ` + s.target.Address + ` dev eth0 src $FAR
		$IP route add default via $CLIENT
		$IP route add default via ` + s.pick("198.51.100.2", "2001:db8:1::2") + ` table 100
		$IP rule add pref 900 from ` + s.target.Address + ` lookup 100`)
}

func fromItself(s *scene)    { s.client = s.pod.Place }
func fromNeighbour(s *scene) { s.client = s.Pod("b").Place }
func otherPod(s *scene)      { s.Pod("b") }

const (
	other        = "10.88.0.3"
	bridgeCalls  = "echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables\n"
	bridgeSkips  = "echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables\n"
	inPod        = "ip netns exec a "
	passOnInPod  = inPod + "iptables-nft -t nat -A PREROUTING -p $PROTO --dport 81 -j DNAT --to " + other + ":80; " + inPod + "iptables-nft -t nat -A POSTROUTING -j MASQUERADE -d " + other + "\n"
	proxyRouting = "$IP rule add pref 700 fwmark 1 lookup 100; $IP route add local default dev lo table 100\n"
)

// silentPort leads the host port to one on which the pod does not listen.
func silentPort(s *scene) {
	s.Add(s.pod, testbed.Map(8080, 81), testbed.Map(8080, 81).UDP(), testbed.DualStack, named)
}

func forwarder(s *scene) {
	otherPod(s)
	silentPort(s)
	s.answer = "b:80"
}

// transparentProxy listens as one does, without which the rule would drop the packet.
func transparentProxy(s *scene) {
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { s.Must(unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1)) })
	}}
	listener, err := config.Listen(s.Context(), "tcp", ":7893")
	s.Must(err)
	s.Cleanup(func() { listener.Close() })
}

// kubeProxyNftables has the shape of kube-proxy's table, with two endpoints.
const kubeProxyNftables = `nft -f - <<END
	table ip kube-proxy {
		set nodeport-ips { type ipv4_addr; elements = { $NODE }; }
		chain endpoint { meta l4proto $PROTO dnat to ` + other + `:80; }
		chain service { numgen random mod 2 vmap { 0 : goto endpoint, 1 : goto endpoint }; }
		map service-ips { type ipv4_addr . inet_proto . inet_service : verdict; elements = { 10.96.0.1 . $PROTO . 8080 : goto service }; }
		map service-nodeports { type inet_proto . inet_service : verdict; elements = { $PROTO . 30080 : goto service }; }
		chain services {
			ip daddr . meta l4proto . th dport vmap @service-ips
			ip daddr @nodeport-ips meta l4proto . th dport vmap @service-nodeports
		}
		chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
		chain nat-output { type nat hook output priority -100; jump services; }
	}
END
`

const nodePort = "nft add element ip kube-proxy service-nodeports { $PROTO . 8080 : goto service }\n"

// iptablesDrop is a rule that drops the connection.
func iptablesDrop(name, table, rule string, evidence ...string) change {
	return change{
		name: name, stores: bothModes, script: "$T -t " + table + " " + rule,
		code: "dropped", rule: rule, evidence: append(evidence, "table "+table),
	}
}

func nativeDrop(name, family, hook, rule string) change {
	return change{
		name: name, protocol: "tcp", family: 4,
		script: fmt.Sprintf("nft 'table %s filter { chain through { type filter hook %s; udp dport 81 drop; %s; }; }'", family, hook, rule),
		code:   "dropped", rule: rule, evidence: words("chain through of table " + family + " filter"),
	}
}

// diversion is a rule that comes before the pod's.
func diversion(name, table, rule string) change {
	return change{
		name: name, stores: bothModes, family: 4,
		script: "$T -t " + table + " " + strings.Replace(rule, "-A", "-I", 1) + "; $T -t nat -I PREROUTING -p sctp -j REDIRECT",
		code:   "diverted", rule: rule, evidence: words("table " + table),
	}
}

// foundBy marks a fault that needs no trace.
func (c change) foundBy(finding string) change {
	c.untraced, c.finding = true, finding
	return c
}

func (c change) over(protocol string, family int) change {
	c.protocol, c.family = protocol, family
	return c
}

var firewallFaults = []change{
	iptablesDrop("raw", "raw", "-A PREROUTING -p $PROTO -m $PROTO --dport 8080 -j DROP"),
	iptablesDrop("mangle before NAT", "mangle", "-A PREROUTING -i lan0 -p $PROTO -j DROP"),
	iptablesDrop("mangle postrouting", "mangle", "-A POSTROUTING -o br0 -p $PROTO -m mark ! --mark 0x1 -j DROP"),
	iptablesDrop("security", "security", "-A FORWARD -j DROP").foundBy("forward-drop"),
	iptablesDrop("reject", "filter", "-A FORWARD -p tcp -j REJECT --reject-with tcp-reset").over("tcp", 0).foundBy("forward-drop"),
	iptablesDrop("policy", "filter", "-P FORWARD DROP").foundBy("forward-drop"),
	iptablesDrop("reply", "filter", "-A FORWARD -i br0 -j DROP", "the reply"),
	iptablesDrop("reply in raw", "raw", "-A PREROUTING -s $SUBNET -p $PROTO -j DROP", "the reply"),
	iptablesDrop("end of the handshake", "filter", "-A FORWARD -i lan0 -m conntrack --ctstate ESTABLISHED -j DROP", "second packet").over("tcp", 0),
	{
		name: "a user's chain", stores: testbed.Stores,
		script: `$T -N DOCKER-USER; $T -A FORWARD -j DOCKER-USER; $T -A DOCKER-USER -p sctp -j DROP
			$T -A DOCKER-USER -i lan0 -p $PROTO --dport 80 -j DROP; $T -A DOCKER-USER -p icmp -j DROP`,
		code: "dropped", rule: "-A DOCKER-USER -i lan0 -p $PROTO -m $PROTO --dport 80 -j DROP", evidence: words("rule 2", "$T"),
		untraced: true, finding: "forward-drop",
	},
	nativeDrop("native forward", "inet", "forward priority 0", "tcp dport 80 reject with tcp reset").foundBy("forward-drop"),
	nativeDrop("verdict map", "ip", "forward priority 10", "ct state vmap { established : accept, new : drop }").foundBy("forward-drop"),
	nativeDrop("native prerouting", "inet", "prerouting priority -400", `iifname "lan0" tcp dport { 22, 8080 } drop`),
	nativeDrop("ingress", "netdev", `ingress device "lan0" priority 0`, "tcp dport 8080 drop"),
	nativeDrop("egress", "netdev", `egress device "lan0" priority 0`, "tcp sport 8080 drop"),
	nativeDrop("bridge", "bridge", "output priority 0", "tcp dport 80 drop"),
	nativeDrop("native reply", "ip", "forward priority 0", `oifname "lan0" drop`),
	{
		name: "native policy",
		script: `nft 'table inet guard { chain through { type filter hook forward priority 0; policy drop
			ct state { established, related } accept; iifname "docker0" accept; }; }'`,
		code: "dropped", rule: "type filter hook forward priority filter; policy drop;", evidence: words("through", "inet guard"),
		untraced: true, finding: "forward-drop",
	},
	{
		name: "a queue that nobody reads", stores: bothModes, script: "$T -A FORWARD -j NFQUEUE --queue-num 3",
		code: "unknown", rule: "-A FORWARD -j NFQUEUE --queue-num 3", evidence: words("last seen"), manual: true,
	},
	{
		name: "a firewall in the pod", script: inPod + "nft 'table inet f { chain in { type filter hook input priority 0; $L3 saddr $CLIENT drop; }; }'",
		code: "unknown", evidence: words("last seen leaving by br0", "$POD"), manual: true,
	},
	{
		name: "a firewall beyond the node", protocol: "tcp",
		script: "ip netns exec lan nft 'table inet f { chain in { type filter hook input priority 0; tcp sport 8080 drop; }; }'",
		code:   "unknown", evidence: words("did not complete the handshake"), manual: true,
	},
}

var natFaults = []change{
	diversion("redirect", "nat", "-A PREROUTING -p $PROTO -m $PROTO --dport 8080 -j REDIRECT --to-ports 9999").foundBy("diverted"),
	diversion("dnat", "nat", "-A PREROUTING -i lan0 -j DNAT --to-destination 10.88.7.7").foundBy("diverted"),
	diversion("accept", "nat", "-A CNI-HOSTPORT-DNAT -i lan0 -j ACCEPT").foundBy("diverted"),
	diversion("return", "nat", "-A PREROUTING -i lan0 -j RETURN"),
	diversion("untracked request", "raw", "-A PREROUTING -p $PROTO -m $PROTO --dport 8080 -j CT --notrack"),
	diversion("untracked reply", "raw", "-A PREROUTING -p $PROTO -m $PROTO --sport 80 -j NOTRACK"),
	diversion("zone of the request", "raw", "-A PREROUTING -i lan0 -j CT --zone 7"),
	diversion("zone of the reply", "raw", "-A PREROUTING -i br0 -j CT --zone 7"),
	{
		name:   "native notrack",
		script: "nft 'table inet fast { chain pre { type filter hook prerouting priority raw; $PROTO sport 80 notrack accept; }; }'",
		code:   "diverted", rule: "$PROTO sport 80 notrack accept",
	},
	{
		name:   "native zone",
		script: `nft 'table inet zones { chain pre { type filter hook prerouting priority raw; iifname "lan0" ct zone set 7; }; }'`,
		code:   "diverted", rule: `iifname "lan0" ct zone set 7`,
	},
	{
		name: "an untracked reply that is dropped as invalid", stores: bothModes,
		script: "$T -t raw -A PREROUTING -p $PROTO --sport 80 -j NOTRACK; $T -A FORWARD -m conntrack --ctstate INVALID,UNTRACKED -j DROP",
		code:   "diverted", evidence: words("NOTRACK"),
	},
	{
		name: "native DNAT", stores: testbed.Stores, family: 6, prepare: otherPod,
		script: "nft 'table inet early { chain pre { type nat hook prerouting priority -150; $PROTO dport 8080 dnat ip6 to [fd00:88::3]:80; }; }'",
		code:   "diverted", rule: "$PROTO dport 8080 dnat ip6 to [fd00:88::3]:80", evidence: words("inet early"), untraced: true, finding: "diverted",
	},
	{
		name: "a node port in iptables", stores: bothModes, family: 4, prepare: otherPod,
		script: `N="$T -t nat"; $N -N KUBE-SERVICES; $N -N KUBE-SVC-X; $N -N KUBE-SEP-X; $N -A KUBE-SEP-X -p $PROTO -j DNAT --to ` + other + `:80
			$N -A KUBE-SVC-X -m statistic --mode random --probability 0.5 -j KUBE-SEP-X; $N -A KUBE-SVC-X -j KUBE-SEP-X
			$N -A KUBE-SERVICES ! -d 127.0.0.0/8 -p $PROTO --dport 8080 -m addrtype --dst-type LOCAL -j KUBE-SVC-X
			$N -I PREROUTING -j KUBE-SERVICES`,
		code: "diverted", rule: "-A KUBE-SEP-X -p $PROTO -j DNAT --to-destination " + other + ":80", manual: true, untraced: true, finding: "diverted",
	},
	{
		name: "a node port in nftables", stores: testbed.Stores, family: 4, prepare: otherPod, script: kubeProxyNftables + nodePort,
		code: "diverted", evidence: words("kube-proxy", other), manual: true, untraced: true, finding: "diverted",
	},
	{
		name: "Docker", stores: bothModes, family: 4, prepare: otherPod,
		script: `$T -t nat -N DOCKER; $T -t nat -I PREROUTING -m addrtype --dst-type LOCAL -j DOCKER; $T -t nat -A DOCKER -i docker0 -j RETURN
			$T -t nat -A DOCKER ! -i docker0 -p $PROTO --dport 8080 -j DNAT --to ` + other + ":80",
		code: "diverted", evidence: words("chain DOCKER"), manual: true, untraced: true, finding: "diverted",
	},
	{
		name: "an old conntrack entry", protocol: "udp", family: 4,
		prepare: func(s *scene) {
			otherPod(s)
			s.target.SourcePort = 40000
			s.sh("nft 'table ip old { chain pre { type nat hook prerouting priority -150; udp dport 8080 dnat to " + other + ":80; }; }'")
			s.client.Expect(s.target, "b:80")
		},
		script: "nft delete table ip old", code: "diverted", evidence: words("conntrack"),
	},
	{
		name: "a transparent proxy", stores: bothModes, protocol: "tcp", prepare: transparentProxy,
		script: farClient + proxyRouting + "$T -t mangle -A PREROUTING -i br0 -p tcp -d $FAR -j TPROXY --on-port 7893 --tproxy-mark 1",
		code:   "diverted", evidence: words("TPROXY", "the reply", "routing rule 700", "table 100"),
	},
	{
		name: "a native transparent proxy", protocol: "tcp", family: 4, prepare: transparentProxy,
		script: proxyRouting + `nft 'table ip proxy { chain pre { type filter hook prerouting priority mangle
			iifname "br0" meta l4proto tcp tproxy to :7893 meta mark set 1 accept; }; }'; $T -P INPUT DROP`,
		code: "diverted", evidence: words("tproxy to :7893", "the reply"),
	},
	{
		name: "conditions", stores: bothModes, family: 4, config: `"conditionsV4": ["!", "-s", "` + testbed.ClientV4 + `"]`,
		code: "no-mapping", evidence: words("conditions", "$CLIENT"), manual: true,
	},
	{
		name: "native conditions", stores: []testbed.Store{testbed.Nftables}, family: 4,
		config: `"conditionsV4": ["ip", "saddr", "!=", "` + testbed.ClientV4 + `"]`,
		code:   "no-mapping", evidence: words("conditions", "$CLIENT"), manual: true,
	},
}

var routeFaults = []change{
	{
		name: "forwarding off", family: 4, script: "echo 0 >/proc/sys/net/ipv4/ip_forward",
		code: "forwarding-off", evidence: words("net.ipv4.ip_forward"), untraced: true, finding: "forwarding-off",
	},
	{
		name: "forwarding off on the uplink", family: 4, script: "echo 0 >/proc/sys/net/ipv4/conf/lan0/forwarding",
		code: "forwarding-off", evidence: words("net.ipv4.conf.lan0.forwarding"), untraced: true, finding: "forwarding-off",
	},
	{
		name: "forwarding off on the bridge", family: 4, script: "echo 0 >/proc/sys/net/ipv4/conf/br0/forwarding",
		code: "forwarding-off", evidence: words("net.ipv4.conf.br0.forwarding"), untraced: true, finding: "forwarding-off",
	},
	{
		name: "IPv6 forwarding off", family: 6, script: "echo 0 >/proc/sys/net/ipv6/conf/all/forwarding",
		code: "forwarding-off", evidence: words("net.ipv6.conf.all.forwarding"), untraced: true, finding: "forwarding-off",
	},
	{
		name: "bridge down", family: 4, script: "ip link set br0 down",
		code: "unreachable", evidence: words("br0, which leads to", "is down"), untraced: true, finding: "unreachable",
	},
	{
		name: "veth down", family: 4, script: "ip link set v-a down",
		code: "unreachable", evidence: words("v-a, which leads to", "is down"), untraced: true, finding: "unreachable",
	},
	{
		name: "link down in the pod", family: 4, script: "ip -n a link set eth0 down",
		code: "unreachable", evidence: words("is down in pod"), manual: true, untraced: true, finding: "unreachable",
	},
	{
		name: "veth off the bridge", family: 4, script: "ip link set v-a nomaster",
		code: "unreachable", evidence: words("v-a is not a port"), untraced: true, finding: "unreachable",
	},
	{
		name: "no route to the pod", script: "$IP route del $SUBNET",
		code: "unreachable", evidence: words("no route to $POD"), untraced: true, finding: "unreachable",
	},
	{
		name: "only a default route to the pod", script: "$IP route del $SUBNET; $IP route add default via $CLIENT",
		code: "unreachable", evidence: words("$POD leads to lan0", "br0"), untraced: true, finding: "unreachable",
	},
	{
		name: "an exit node", script: tunnel + "$IP route add default dev vpn0 table 52; $IP route add throw $CLIENT table 52; $IP rule add pref 5270 lookup 52",
		code: "unreachable", evidence: words("vpn0", "br0", "routing rule 5270", "table 52"), untraced: true, finding: "unreachable",
	},
	{
		name: "a routing rule that refuses the request", script: "$IP rule add pref 800 iif lan0 to $SUBNET prohibit",
		code: "unreachable", evidence: words("no route to $POD", "lan0", "routing rule 800"),
	},
	{
		name: "a routing rule that takes the request", script: tunnel + "$IP rule add pref 800 iif lan0 table 7; $IP route add default dev vpn0 table 7",
		code: "unreachable", evidence: words("vpn0", "routing rule 800", "table 7"),
	},
	{
		name: "a mark that takes the request", stores: bothModes,
		script: tunnel + "$IP rule add pref 800 fwmark 8/8 table 7; $IP route add default dev vpn0 table 7; $T -t mangle -A PREROUTING -i lan0 -j MARK --or-mark 8",
		code:   "diverted", evidence: words("vpn0", "-j MARK", "table 7"),
	},
	{
		name: "a second uplink", prepare: secondUplink,
		code: "unreachable", evidence: words("came in by wan0", "left by lan0", "main table"),
	},
	{
		name: "a second uplink with the reverse path filter", family: 4, prepare: secondUplink, script: "echo 1 >/proc/sys/net/ipv4/conf/wan0/rp_filter",
		code: "unreachable", evidence: words("wan0", "rp_filter"),
	},
	{
		name: "a tunnel that takes the reply",
		script: farClient + tunnel + `$IP route add default dev vpn0 table 51820; $IP rule add pref 901 not fwmark 51820 lookup 51820
			$IP rule add pref 900 lookup main suppress_prefixlength 0; echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter`,
		code: "unreachable", evidence: words("came in by lan0", "left by vpn0", "routing rule 901", "table 51820"),
	},
	{
		name: "a dead gateway", family: 4, script: farClient + "ip route replace default via 192.0.2.77",
		code: "unreachable", evidence: words("192.0.2.77", "nobody on lan0"), manual: true,
	},
	{
		name: "a dead gateway for a datagram", family: 6, protocol: "udp", script: farClient + "ip -6 route replace default via 2001:db8::77",
		code: "unreachable", evidence: words("2001:db8::77", "nobody on lan0"), manual: true,
	},
	{
		name: "a routing rule that keeps the reply", script: farClient + "$IP rule add pref 800 iif br0 to $FAR table 7; $IP route add local default dev lo table 7",
		code: "diverted", evidence: words("the reply", "routing rule 800", "table 7"), manual: true,
	},
	{
		name: "no route to the client", family: 4,
		script: farClient + `ip route del default; ip -n lan neighbour replace $NODE dev eth0 lladdr $(ip -brief link show lan0 | awk '{print $3}')
			echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter`,
		code: "unreachable", evidence: words("no route to $FAR"), manual: true,
	},
	{
		name: "a link-local client", family: 6,
		prepare: func(s *scene) { s.target.Address = "fe80::1%eth0" },
		script:  "ip address add fe80::1/64 dev lan0 nodad; ip -n lan address add fe80::2/64 dev eth0 nodad",
		code:    "unreachable", evidence: words("link-local"), manual: true,
	},
	{
		name: "the same subnet on a second bridge", family: 4,
		prepare: func(s *scene) { s.Successor("b", s.pod) },
		script:  "ip link add br1 up type bridge; ip address add 10.88.0.1/16 dev br1; ip link set v-a master br1",
		code:    "unreachable", evidence: words("br0", "br1", "subnet"), manual: true, untraced: true, finding: "unreachable",
	},
	{
		name: "the same address on the same bridge", family: 4,
		prepare: func(s *scene) { s.Successor("b", s.pod) },
		script:  "ip neighbour replace $POD dev br0 lladdr $(ip -n b -brief link show eth0 | awk '{print $3}')",
		code:    "unreachable", evidence: words("also in use behind v-b"), manual: true, untraced: true,
	},
	{
		name: "a stale link address", script: "ip neighbour replace $POD dev br0 lladdr 02:00:00:00:00:07",
		code: "unreachable", evidence: words("02:00:00:00:00:07"), untraced: true,
	},
	{
		name: "a macvlan", family: 4, config: `"masqAll": true`,
		prepare: func(s *scene) {
			s.Del(s.pod)
			s.pod = s.BarePod("m")
			s.pod.IPv4 = "192.0.2.50"
			s.Sh("ip link add eth0 link lan0 netns m type macvlan mode bridge; ip -n m link set eth0 up; ip -n m address add 192.0.2.50/24 dev eth0")
			s.pod.Serve("", 80, "a:80")
			s.Add(s.pod, web, web.UDP(), testbed.Config(`"masqAll": true`))
		},
		code: "unreachable", evidence: words("macvlan of lan0"), untraced: true, finding: "unreachable",
	},
}

var podFaults = []change{
	{
		name: "no route back in the pod", script: "$IP -n a route del default",
		code: "unreachable", evidence: words("no route back to"), untraced: true,
	},
	{
		name: "the pod answers by another network", family: 4,
		script: `ip link add net1 up type veth peer net1 netns a; ip -n a link set net1 up
			ip -n a address add 10.77.0.2/24 dev net1; ip -n a route replace default via 10.77.0.1`,
		code: "unreachable", evidence: words("route back", "net1"), manual: true,
	},
	{
		name: "the pod has lost its address", family: 6, protocol: "tcp", script: "ip -6 -n a address flush dev eth0; ip neighbour flush dev br0",
		code: "unreachable", evidence: words("nobody on br0"), manual: true,
	},
	{
		name: "hairpin mode off", prepare: fromItself, script: bridgeCalls + "ip link set v-a type bridge_slave hairpin off",
		code: "unreachable", evidence: words("hairpin", "v-a"),
	},
	{
		name: "hairpin mode off where only the bridge calls netfilter", prepare: fromItself,
		script: bridgeSkips + "ip link set br0 type bridge nf_call_iptables 1 nf_call_ip6tables 1; ip link set v-a type bridge_slave hairpin off",
		code:   "unreachable", evidence: words("hairpin", "v-a"),
	},
	{
		name: "hairpin mode off on a promiscuous bridge", stores: testbed.Stores, prepare: fromItself,
		script: bridgeCalls + "ip link set br0 promisc on; ip link set v-a type bridge_slave hairpin off",
		code:   "unreachable", evidence: words("hairpin", "v-a"),
	},
	{
		name: "a neighbour without snat", config: `"snat": false`, prepare: fromNeighbour, script: bridgeSkips,
		code: "unreachable", evidence: words("not masqueraded"), manual: true,
	},
	{
		name: "the pod itself without snat", config: `"snat": false`, prepare: fromItself, script: bridgeCalls,
		code: "unreachable", evidence: words("not masqueraded"), manual: true,
	},
	{
		name: "an overwritten mark", stores: bothModes, prepare: fromItself, script: "$T -A FORWARD -j MARK --set-mark 0",
		code: "unreachable", rule: "-A FORWARD -j MARK --set-xmark 0x0/0xffffffff",
	},
	{
		name: "an exemption from masquerading", stores: bothModes, prepare: fromNeighbour, script: bridgeSkips + "$T -t nat -I POSTROUTING -d $SUBNET -j ACCEPT",
		code: "unreachable", rule: "-A POSTROUTING -d $SUBNET -j ACCEPT",
	},
	{name: "nothing listens", prepare: silentPort, code: "not-listening", evidence: words("[::]:80/$PROTO"), manual: true, untraced: true},
	{
		name: "a forwarder that may not forward", family: 4, prepare: forwarder, script: passOnInPod + inPod + "sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'",
		code: "forwarding-off", evidence: words("net.ipv4.ip_forward is 0 inside"), untraced: true, finding: "forwarding-off",
	},
	{
		name: "a reload", stores: testbed.Stores, prepare: func(s *scene) { s.ReloadFirewall() },
		code: "rules-missing", evidence: words("shop/front"), untraced: true, finding: "missing-rules",
	},
	{
		name: "a newer pod", prepare: func(s *scene) { s.Add(s.Pod("b"), web, web.UDP(), testbed.DualStack) },
		code: "shadowed", evidence: words("shop/front", "come first"), manual: true, untraced: true, finding: "shadowed-port",
	},
	{
		name: "a newer pod that is gone",
		prepare: func(s *scene) {
			newer := s.Pod("b")
			s.Add(newer, web, web.UDP(), testbed.DualStack)
			newer.Kill()
		},
		code: "shadowed", evidence: words("shop/front", "is gone"), untraced: true, finding: "shadowed-port",
	},
	{
		name: "a pending teardown", stores: []testbed.Store{testbed.Legacy},
		prepare: func(s *scene) {
			s.Install(testbed.Broken)
			s.Del(s.pod, web, web.UDP(), testbed.DualStack, named)
		},
		code: "unreachable", evidence: words("teardown is pending", "binary-broken", testbed.BrokenLibrary), manual: true, untraced: true, finding: "pending-teardown",
	},
	{name: "no mapping", prepare: func(s *scene) { s.Del(s.pod) }, code: "no-mapping", manual: true, untraced: true},
}

var harmlessChanges = []change{
	{name: "nothing", stores: testbed.Stores, evidence: words("was answered", "sees the source address $CLIENT")},
	{name: "a far client", script: farClient, evidence: words("sees the source address $FAR")},
	{name: "masqAll", stores: testbed.Stores, family: 4, config: `"masqAll": true`, evidence: words("sees the source address "+testbed.GatewayV4, "because of rule")},
	{
		name: "another program's masquerading", stores: bothModes, family: 4, script: "$T -t nat -A POSTROUTING -o br0 -j MASQUERADE --random",
		rule: "-A POSTROUTING -o br0 -j MASQUERADE --random", evidence: words("sees the source address " + testbed.GatewayV4),
	},
	{
		name: "a native SNAT", family: 4,
		script: `nft 'table ip hide { chain out { type nat hook postrouting priority 50; oifname "br0" snat to 10.88.0.1; }; }'`,
		rule:   `oifname "br0" snat to 10.88.0.1`,
	},
	{name: "the pod itself", prepare: fromItself, script: bridgeCalls},
	{name: "a neighbour", prepare: fromNeighbour, script: bridgeSkips},
	{name: "the node itself", prepare: func(s *scene) { s.client = s.Self }, evidence: words("outside was not observed")},
	{name: "hairpin mode off, for another client", script: bridgeCalls + "ip link set v-a type bridge_slave hairpin off"},
	{name: "an overwritten mark, for another client", script: "$T -A FORWARD -j MARK --set-mark 0"},
	{
		name: "rules for other traffic ahead of the pod's", stores: bothModes, family: 4,
		script: `I="$T -t nat -I PREROUTING"; $I ! -d $NODE -p $PROTO --dport 8080 -j REDIRECT; $I ! -i lan0 -j DNAT --to 10.88.7.7
			$I -s 198.51.100.0/24 -p $PROTO --dport 8080 -j REDIRECT; $I -m addrtype ! --dst-type LOCAL -j REDIRECT
			$I -p $PROTO --dport 8080 -m length --length 999 -j REDIRECT
			$T -t nat -A PREROUTING -p $PROTO --dport 8080 -j REDIRECT`,
	},
	{name: "kube-proxy with other ports", family: 4, script: kubeProxyNftables},
	{
		name: "a node port in an older table", stores: []testbed.Store{testbed.IptablesNFT, testbed.Legacy}, family: 4,
		prepare: func(s *scene) {
			otherPod(s)
			if s.Store == testbed.IptablesNFT {
				s.ReloadFirewall()
				s.sh("$T -t nat -N EARLY\n" + kubeProxyNftables + nodePort)
				s.Command("repair").OK()
			} else {
				s.sh(strings.ReplaceAll(kubeProxyNftables, "-100", "-90") + nodePort)
			}
		},
	},
	{name: "a zone for both directions", script: "for chain in PREROUTING OUTPUT; do $T -t raw -A $chain -j CT --zone 7; done"},
	{name: "a tunnel for other traffic", script: tunnel + "$IP route add $FAR dev vpn0 table 52; $IP rule add pref 5270 lookup 52"},
	{
		name: "an asymmetric route", protocol: "tcp", family: 4,
		script: farClient + `ip link add lan1 up type veth peer eth1 netns lan; ip -n lan link set eth1 up
			ip address add 198.51.100.1/24 dev lan1; ip -n lan address add 198.51.100.2/24 dev eth1; ip route replace default via 198.51.100.2
			for place in "" "ip netns exec lan"; do $place sh -c 'echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter'; done`,
	},
	{
		name: "forwarding only where it is needed", family: 4,
		script: `cd /proc/sys/net/ipv4; echo 0 >ip_forward; echo 1 | tee conf/{lan0,br0}/forwarding`,
	},
	{name: "a sidecar", family: 4, prepare: silentPort, script: inPod + "$T -t nat -A PREROUTING -p $PROTO -j REDIRECT --to-ports 80"},
	{name: "a forwarder", family: 4, prepare: forwarder, script: passOnInPod + inPod + "sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'"},
	{
		name: "a sandbox that takes the address", family: 4, protocol: "tcp",
		script: `ip -n a address flush dev eth0; ip -n a route add local $POD dev lo
			ip -n a route add $SUBNET dev eth0; ip -n a route add default via ` + testbed.GatewayV4,
	},
}

func catalogue() []change {
	return slices.Concat(firewallFaults, natFaults, routeFaults, podFaults, harmlessChanges)
}
