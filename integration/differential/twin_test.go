package differential

import (
	"net/netip"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

var (
	nodeV4, nodeSecondV4, nodeV6 = address(testbed.NodeV4), address(testbed.NodeSecondV4), address(testbed.NodeV6)
	nodeSecondV6                 = address("2001:db8:9::9")
	clientV4, clientV6           = address(testbed.ClientV4), address(testbed.ClientV6)
	serviceV4, serviceV6         = address("10.96.0.10"), address("fd00:96::10")
	localhost                    = address("127.0.0.1")
)

func address(text string) netip.Addr { return netip.MustParseAddr(text) }

// twin is one of the two nodes. It serves every host port itself, and so does the LAN.
type twin struct {
	*sim.Host
	name string
}

// nodeRules are what an interface plugin and kube-proxy in IPVS mode leave.
const nodeRules = `*nat
:KUBE-MARK-MASQ - [0:0]
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
-A POSTROUTING -s PODS -o lan0 -j MASQUERADE
-A PREROUTING -d SERVICE -j ACCEPT
-A OUTPUT -d SERVICE -j ACCEPT
COMMIT
`

// newTwin takes the folder of libcni's cache. The twins share their files, so only one can have the usual folder.
func (p *player) newTwin(name, cacheDir string) *twin {
	node, lan := wire.NewNetns(p.T, "/run/netns/"+name), wire.NewNetns(p.T, "/run/netns/"+name+"-lan")
	on := netip.PrefixFrom
	node.Cable("lan0", []netip.Prefix{on(nodeV4, 24), on(nodeSecondV4, 24), on(nodeV6, 32), on(nodeSecondV6, 32)}, lan, []netip.Prefix{on(clientV4, 24), on(clientV6, 32)})
	node.AddDevice("kube-ipvs0", nil, on(serviceV4, 32), on(serviceV6, 128))
	for i := range networkCount {
		node.AddBridge(bridgeOf(i))
	}
	mode := strings.Replace(string(p.Store), "nftables", "iptables-nft", 1)
	for command, words := range map[string]*strings.Replacer{
		mode:             strings.NewReplacer("PODS", "10.0.0.0/12", "SERVICE", serviceV4.String()),
		"ip6" + mode[2:]: strings.NewReplacer("PODS", "fd00::/28", "SERVICE", serviceV6.String()),
	} {
		node.Do(func() {
			p.Exec([]string{testbed.ToolDir + "/" + command + "-restore"}, testbed.Stdin(words.Replace(nodeRules))).OK()
		})
	}
	for name, value := range map[string]string{
		"ipv4.ip_forward": "1", "ipv6.conf.all.forwarding": "1",
		// No flow ends by itself, however slow the machine is.
		"netfilter.nf_conntrack_udp_timeout": "3600", "netfilter.nf_conntrack_udp_timeout_stream": "3600",
	} {
		node.Sysctl("net."+name, value)
	}
	p.prober.Serve(node, sim.TheNode, hostPorts...)
	p.prober.Serve(lan, sim.TheLAN, hostPorts...)
	return &twin{name: name, Host: sim.NewHost(p.Node, node, lan, sim.Options{
		Prober: p.prober, ContainerPorts: append([]int{webPort}, hostPorts...), StrictRPFilter: true, CacheDir: cacheDir,
	})}
}

func (t *twin) close() {
	t.Close()
	t.Self.Close()
	t.LAN.Close()
}
