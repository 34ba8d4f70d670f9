package differential

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// TestWholeChainDoesWhatStocksDoes has libcni run random conflists of the real plugins on both twins.
// On one of them, install and uninstall come and go between the calls, and the firewall is reloaded.
func TestWholeChainDoesWhatStocksDoes(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.DeployStock()
		n.Sh("rm -r " + testbed.DeployedConfDir)
		n.Must(os.Setenv("PATH", "/usr/sbin:/usr/bin"))
		p := &player{Node: n, prober: wire.NewProber(n.T)}
		first := n.Setting("DIFFERENTIAL_SEED", 1)
		for seed := first; seed < first+n.Setting("DIFFERENTIAL_RUNS", 2); seed++ {
			p.playChain(seed)
		}
		if p.matched == 0 {
			n.Error("stock carried no packet, so nothing was compared")
		}
		n.Logf("%d steps; stock carried %d packets", p.steps, p.matched)
	}, testbed.Legacy, testbed.IptablesNFT)
}

// chainTwin is a node with a runtime.
type chainTwin struct {
	node, lan *wire.Netns
	cni       *libcni.CNIConfig
	list      *libcni.NetworkConfigList
	pods      map[string]*chainPod
}

type chainPod struct {
	netns     *wire.Netns
	call      *libcni.RuntimeConf
	addresses []netip.Addr
}

type chainRun struct {
	*player
	random      *rand.Rand
	ours, stock *chainTwin
	// story is what has happened so far.
	story []string
}

func (r *chainRun) pick(choices ...string) string { return choices[r.random.IntN(len(choices))] }

// conflist has TWIN for the twin's name.
func (r *chainRun) conflist() string {
	plugins := []string{
		fmt.Sprintf(`{"type": %s%s, "ipam": {"type": "host-local", "dataDir": "/var/lib/cni/TWIN", "routes": [{"dst": "0.0.0.0/0"}],
			"ranges": [[{"subnet": "10.99.0.0/29"}]]}}`,
			r.pick(`"ptp"`, `"bridge", "isGateway": true`, `"bridge", "isGateway": true, "hairpinMode": true`),
			r.pick("", `, "ipMasq": true`, `, "ipMasq": true`, `, "ipMasq": true, "ipMasqBackend": "nftables"`)),
		`{"type": "portmap", "capabilities": {"portMappings": true}}`,
		`{"type": "firewall"` + r.pick("", `, "backend": "iptables"`, `, "ingressPolicy": "same-bridge"`, `, "iptablesAdminChainName": "ADMIN"`) + "}",
	}
	r.random.Shuffle(2, func(i, j int) { plugins[1+i], plugins[1+j] = plugins[1+j], plugins[1+i] })
	return fmt.Sprintf(`{"cniVersion": %q, "name": "pods", "plugins": [%s]}`, r.pick("0.4.0", "1.0.0", "1.1.0"), strings.Join(plugins, ", "))
}

func (r *chainRun) newTwin(name, binDir, cacheDir, conflist string) *chainTwin {
	t := &chainTwin{
		node: wire.NewNetns(r.T, "/run/netns/"+name), lan: wire.NewNetns(r.T, "/run/netns/"+name+"-lan"),
		cni: libcni.NewCNIConfigWithCacheDir([]string{binDir}, cacheDir, nil), pods: map[string]*chainPod{},
	}
	t.node.Cable("lan0", []netip.Prefix{netip.PrefixFrom(nodeV4, 24)}, t.lan, []netip.Prefix{netip.PrefixFrom(clientV4, 24)})
	t.node.Sysctl("net.ipv4.ip_forward", "1")
	r.prober.Serve(t.lan, sim.TheLAN, webPort)
	r.closeForwarding(t)
	var err error
	t.list, err = libcni.NetworkConfFromBytes([]byte(strings.ReplaceAll(conflist, "TWIN", name)))
	r.Must(err)
	return t
}

// closeForwarding makes the rules of firewall matter, and still lets clients reach host ports.
func (r *chainRun) closeForwarding(t *chainTwin) {
	t.node.Do(func() {
		r.Sh(fmt.Sprintf("%s -P FORWARD DROP; %[1]s -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT", r.Store))
	})
}

func (p *player) playChain(seed int) {
	p.Sh("rm -rf /run/portmap-shim /var/lib/cni /var/log/*")
	r := &chainRun{player: p, random: rand.New(rand.NewPCG(uint64(seed), uint64(len(p.Store))))}
	conflist := r.conflist()
	r.story = []string{fmt.Sprint("DIFFERENTIAL_SEED=", seed), conflist}
	r.ours = r.newTwin("ours", testbed.DeployedBinDir, "/var/lib/cni", conflist)
	r.stock = r.newTwin("stock", testbed.PeerDir, "/var/lib/cni/stock", conflist)

	r.command("uninstall")
	r.add(0)
	r.command("install")
	for i := 1; i <= 8; i++ {
		names := slices.Sorted(maps.Keys(r.ours.pods))
		switch roll := r.random.IntN(8); {
		case len(names) == 0, roll < 3 && len(names) < 3:
			r.add(i)
		case roll < 5:
			r.del(r.pick(names...))
		case roll == 5:
			r.check(r.pick(names...))
		case roll == 6:
			r.story = append(r.story, "a reload")
			r.ours.node.Do(r.ReloadFirewall)
			r.closeForwarding(r.ours)
			r.command("repair")
		default:
			r.command(r.pick("uninstall", "install --wrap=firewall", "install"))
		}
		r.steps++
		r.compareTraffic()
	}
	for _, name := range slices.Sorted(maps.Keys(r.ours.pods)) {
		r.del(name)
	}
	r.ours.node.Do(func() {
		left := r.Rules() + r.Sh("nft list ruleset; ls /var/lib/cni/ours/pods")
		r.require(!strings.Contains(left, "10.99.0."), "something is left of the pods:\n%s", left)
	})
	for _, t := range []*chainTwin{r.ours, r.stock} {
		t.node.Close()
		t.lan.Close()
	}
}

func (r *chainRun) require(holds bool, format string, values ...any) {
	r.Helper()
	if !holds {
		r.Fatalf("%s\nThen %s", strings.Join(r.story, "\n"), fmt.Sprintf(format, values...))
	}
}

func (r *chainRun) command(line string) {
	r.story = append(r.story, line)
	r.ours.node.Do(func() {
		// A twin's network is not PID 1's, so the command must be told that it is the node's.
		reply := r.Command(append(strings.Fields(line), "--host-root", "/")...)
		r.require(reply.Exit == 0, "%s", reply)
	})
}

func (r *chainRun) add(number int) {
	name, hostPort := fmt.Sprint("pod", number), 8000+number
	r.story = append(r.story, "ADD "+name)
	var results [2]string
	for i, t := range []*chainTwin{r.ours, r.stock} {
		pod := &chainPod{netns: wire.NewNetns(r.T, fmt.Sprint(t.node.Path, "-", name))}
		pod.call = &libcni.RuntimeConf{
			ContainerID: name, NetNS: pod.netns.Path, IfName: "eth0",
			CapabilityArgs: map[string]any{"portMappings": []testbed.Port{testbed.Map(hostPort, webPort)}},
		}
		r.prober.Serve(pod.netns, name, webPort)
		t.node.Do(func() {
			printed, err := t.cni.AddNetworkList(r.Context(), t.list, pod.call)
			r.require(err == nil, "ADD failed on %s: %v", t.node.Path, err)
			result, err := current.GetResult(printed)
			r.Must(err)
			pod.addresses = []netip.Addr{address(result.IPs[0].Address.IP.String())}
			text, _ := json.Marshal([]any{printed.Version(), result.IPs, result.Routes, len(result.Interfaces)})
			results[i] = string(text)
		})
		t.pods[name] = pod
	}
	r.require(results[0] == results[1], "the result is %s, and under stock %s", results[0], results[1])
}

func (r *chainRun) check(name string) {
	r.story = append(r.story, "CHECK "+name)
	var ours, stock error
	r.ours.node.Do(func() { ours = r.ours.cni.CheckNetworkList(r.Context(), r.ours.list, r.ours.pods[name].call) })
	r.stock.node.Do(func() { stock = r.stock.cni.CheckNetworkList(r.Context(), r.stock.list, r.stock.pods[name].call) })
	r.require(ours == nil || stock != nil, "CHECK failed: %v", ours)
}

func (r *chainRun) del(name string) {
	r.story = append(r.story, "DEL "+name+", twice")
	for _, t := range []*chainTwin{r.ours, r.stock} {
		pod := t.pods[name]
		for range 2 {
			t.node.Do(func() {
				err := t.cni.DelNetworkList(r.Context(), t.list, pod.call)
				r.require(err == nil || t == r.stock, "DEL failed: %v", err)
			})
		}
		pod.netns.Close()
		delete(t.pods, name)
	}
}

// compareTraffic sends packets to each pod's host port, from each pod to the LAN, and between the pods.
func (r *chainRun) compareTraffic() {
	for name, pod := range r.ours.pods {
		hostPort := pod.call.CapabilityArgs["portMappings"].([]testbed.Port)[0].Host
		r.comparePacket(sim.TheLAN, at(nodeV4, hostPort))
		r.comparePacket(name, at(clientV4, webPort))
		for other := range r.ours.pods {
			if other != name {
				r.comparePacket(other, at(pod.addresses[0], webPort))
			}
		}
	}
}

func (r *chainRun) comparePacket(from string, to netip.AddrPort) {
	send := func(t *chainTwin, wait bool) (outcome wire.Outcome) {
		place := t.lan
		if from != sim.TheLAN {
			place = t.pods[from].netns
		}
		place.Do(func() {
			if outcome = r.prober.Send(wire.Probe{Protocol: "tcp", To: to}, shrinkPatience/4); wait && !outcome.Answered {
				outcome = r.prober.Send(wire.Probe{Protocol: "tcp", To: to}, patience)
			}
		})
		return outcome
	}
	stock := send(r.stock, false)
	ours := send(r.ours, stock.Answered)
	if ours.Answered && !stock.Answered {
		stock = send(r.stock, true)
	}
	isSame := ours.Answered == stock.Answered && (!ours.Answered || ours.Server == stock.Server && ours.From == stock.From)
	r.require(isSame, "a packet from %s to %s %s.\nUnder stock it %s.", from, to, ours, stock)
	if stock.Answered {
		r.matched++
	}
}
