package operating

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// paste runs the last command of a finding's remedy.
func (r report) paste(code string) {
	r.node.Helper()
	for _, f := range r.Findings {
		if command := regexp.MustCompile("`([^`]+)`$").FindStringSubmatch(f.Remedy); f.Code == code && command != nil {
			r.node.Sh(command[1])
			return
		}
	}
	r.node.Fatalf("no command for %s among %+v", code, r.Findings)
}

// listenAs starts a daemon on the node under a name.
func listenAs(n *testbed.Node, name string, port int) {
	n.Helper()
	n.Sh(fmt.Sprintf(`cp "$(command -v socat)" /opt/%s; /opt/%[1]s TCP-LISTEN:%d,fork EXEC:true >/dev/null 2>&1 &
		until ss -Hltn | grep -q ':%[2]d '; do sleep 0.05; done`, name, port))
}

func TestDoctorFindsAHostDaemonWhosePortAPodTakes(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Self.Serve(testbed.NodeV4, 5353, "daemon")
		listenAs(n, "conmon", 8081)
		n.Add(n.Pod("harmless"), testbed.Map(5353, 80).On(testbed.NodeSecondV4), testbed.Map(8081, 80))
		doctor(n).lacks("host-port-in-use")

		listenAs(n, "sshd", 2222)
		n.Add(n.Pod("a"), named, testbed.Map(5350, 80).UDP().Run(10), testbed.Map(2222, 80))
		r := doctor(n)
		r.finds("warning", "host-port-in-use", "PID 1", testbed.NodeV4+":5353/udp", "shop/front")
		r.finds("error", "host-port-in-use", "SSH", "(sshd)", "2222/tcp")
	})
}

func TestDoctorFindsAHostIPThatIsGone(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), named, web.On(testbed.NodeSecondV4), testbed.Map(8081, 80).On("127.0.0.5"))
		doctor(n).lacks("address-missing")
		n.Sh("ip address del " + testbed.NodeSecondV4 + "/24 dev lan0")
		doctor(n).finds("error", "address-missing", testbed.NodeSecondV4, "shop/front")
	})
}

func TestDoctorFindsForwardingOffOnOneInterface(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.Sh(`ip link add eth1.100 up type veth peer other; ip link set other up; ip address add 198.51.100.1/24 dev eth1.100
			ip route add default via ` + testbed.ClientV4 + `; echo 0 >/proc/sys/net/ipv4/conf/eth1.100/forwarding`)
		doctor(n).finds("warning", "forwarding-off", "net.ipv4.conf.eth1/100.forwarding")
		n.Sh("echo 0 >/proc/sys/net/ipv4/conf/lan0/forwarding")
		n.Client.Expect(webPort, testbed.Nobody)
		doctor(n).finds("error", "forwarding-off", "net.ipv4.conf.lan0.forwarding")
	})
}

// A real packet is the judge of each case.
func TestDoctorFindsANativeForwardChainThatDropsThePod(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		for rules, passes := range map[string]bool{
			"": false,
			`ct state { established, related } accept; iifname "docker0" accept`: false,
			"ct state vmap { established : accept, invalid : drop }":             false,
			"ip6 daddr fd00:88::/64 accept; ip saddr 10.88.0.0/16 accept":        false,
			"ct status dnat accept":                      true,
			"ct state vmap { new : accept }":             true,
			"ip daddr 10.88.0.0/16 tcp dport 80 accept":  true,
			"meta mark set 4; meta mark & 4 == 4 accept": true,
		} {
			n.Sh(`nft 'add table inet guard; delete table inet guard
				table inet guard { chain through { type filter hook forward priority 0; policy drop; ct state established accept; ` + rules + "\n};}'")
			n.Logf("with %q", rules)
			if passes {
				doctor(n).lacks("forward-drop")
			} else {
				n.Client.Expect(webPort, testbed.Nobody)
				r := doctor(n)
				r.finds("error", "forward-drop", "chain through of table inet guard", pod.IPv4)
				r.paste("forward-drop")
			}
			n.Client.Expect(webPort, "a:80")
		}
	})
}

func TestDoctorFindsALinkThatIsDownAndAPodThatDoesNotListen(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web, testbed.Map(8081, 81))
		doctor(n).lacks("unreachable", "not-listening")
		n.Add(n.Pod("b", 81), named, testbed.Map(9090, 80))
		n.Sh("ip link set v-a down")
		r := doctor(n)
		r.finds("warning", "not-listening", "shop/front", "[::]:81/tcp")
		r.finds("error", "unreachable", "v-a")
		r.paste("unreachable")
		n.Client.Expect(webPort, "a:80")
	})
}

func TestDoctorFindsAPodWithNoRouteBack(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), named, web, testbed.DualStack)
		doctor(n).lacks("unreachable")
		for family, address := range map[string]string{"-4": testbed.NodeV4, "-6": testbed.NodeV6} {
			n.Sh("ip -netns a " + family + " route del default")
			n.Client.Expect(webPort.At(address), testbed.Nobody)
			r := doctor(n)
			r.finds("warning", "unreachable", "shop/front", "no route back to "+address)
			r.paste("unreachable")
			n.Client.Expect(webPort.At(address), "a:80")
			doctor(n).lacks("unreachable")
		}
	})
}

func TestDoctorWantsNoRouteBackToMasqueradedClients(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web, testbed.Config(`"masqAll": true`))
		n.Add(n.Pod("b"), testbed.Map(8081, 80).On("127.0.0.1"))
		n.Sh("ip -netns a route del default; ip -netns b route del default")
		n.Client.Expect(webPort, "a:80")
		n.Self.Expect(testbed.TCP(8081).At("127.0.0.1"), "b:80")
		doctor(n).lacks("unreachable")
	})
}

func TestDoctorWantsNoDefaultRouteOnASecondNetwork(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		// Only the second network has IPv6, so in that family no default route stands in for its own.
		n.Sh(`ip -netns a -6 route del default; ip link add net1 up type veth peer net1 netns a; ip -netns a link set net1 up
			ip address add 10.77.0.1/24 dev net1; ip address add fd00:77::1/64 dev net1 nodad
			ip -netns a address add 10.77.0.2/24 dev net1; ip -netns a address add fd00:77::2/64 dev net1 nodad`)
		n.Add(pod, web, testbed.Map(8081, 80), testbed.Env("CNI_IFNAME", "net1"), testbed.Config(`"name": "second", "prevResult":
			{"cniVersion": "1.1.0", "ips": [{"address": "10.77.0.2/24"}, {"address": "fd00:77::2/64"}]}`))
		n.Client.Expect(webPort, "a:80")
		doctor(n).lacks("unreachable")

		n.Sh("ip -netns a route del default")
		doctor(n).finds("warning", "unreachable", "no route back to "+testbed.NodeV4)
	})
}

func TestDoctorFindsAPodWithNoAddressForItsPorts(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile(confDir+"/10-pods.conflist", `{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "bridge"}, `+shim+`]}`, 0o644)
		n.Exec([]string{testbed.Cnitool, "add", "pods", n.BarePod("a").Netns}, named, testbed.Env("NETCONFPATH", confDir),
			testbed.Env("CNI_PATH", testbed.PeerDir+":"+testbed.ProductDir),
			testbed.Env("CAP_ARGS", `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}`)).OK()
		doctor(n).finds("error", "no-pod-address", "shop/front", "prevResult")
		n.Contains(n.Command("explain", "8080").Stdout, "no-mapping", "prevResult has no address")

		// After a reboot the file is still there, and its path may be another pod's.
		n.Sh("touch --date 2001-01-01 /var/lib/cni/results/*")
		doctor(n).lacks("no-pod-address")
		n.Lacks(n.Command("explain", "8080").Stdout, "prevResult has no address")
	})
}

func TestDoctorFindsALockThatIsAFolder(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Sh("rm -f " + testbed.XtablesLock + "; mkdir " + testbed.XtablesLock)
		doctor(n).finds("error", "lock-is-folder", testbed.XtablesLock, "FileOrCreate")
	})
}

func TestDoctorFindsAnUnprotectedLoopback(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		doctor(n).lacks("no-loopback-guard")
		n.Sh("ip xfrm policy flush")
		doctor(n).finds("warning", "no-loopback-guard", "br0")
	})
}

func TestDoctorDoesNotFailANodeThatUsesOnlyNftables(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		n.Install(testbed.Empty)
		n.Add(n.Pod("a"), web)
		for _, plugin := range []string{shim, shimWith(`"backend": "nftables"`)} {
			writeConflist(n, plugin)
			doctor(n).finds("warning", "no-usable-iptables", "binary-missing")
			reply := n.Command("doctor", "--conf-dir", confDir, "--bin-dir", binDirs).OK()
			lines := strings.Split(strings.TrimSpace(reply.Stdout), "\n")
			n.Contains(lines[len(lines)-1], "portmap-shim explain")
		}
	})
}

func TestDoctorFindsAPortOfARangeThatDockerTakes(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("iptables-nft -t nat -N DOCKER; iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER")
		n.Add(n.Pod("a", 80, 85), named, web.Run(10))
		doctor(n).lacks("diverted")
		n.Sh("iptables-nft -t nat -A DOCKER ! -i docker0 -p tcp --dport 8085 -j DNAT --to " + n.Pod("docker").IPv4 + ":80")
		listenAs(n, "docker-proxy", 8085)
		n.Client.Expect(testbed.TCP(8085), "docker:80")
		r := doctor(n)
		r.finds("error", "diverted", ":8085/tcp", "shop/front", "docker ps")
		r.lacks("host-port-in-use")
	})
}

// A reload has emptied the zone in which firewall put the pod.
func TestDoctorFindsALostZoneWhateverFirewalldCallsItsChains(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock().Launch("a", 0)
		n.Sh(`iptables-nft -F; nft 'table inet firewalld { chain zone { accept; }; chain any_name { ip saddr 10.99.0.2 drop; }; }'`)
		n.Contains(n.Command("doctor").Stdout, "missing-rules", "firewall")
		n.Sh("nft add rule inet firewalld any_name ip saddr 10.99.0.2 jump zone")
		n.Lacks(n.Command("doctor").Stdout, "missing-rules")
	})
}
