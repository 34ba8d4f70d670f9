//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// withFirewalls runs a story on a node with Debian's ufw and firewalld, laid over
// its /usr and /etc. Pod "web" has host port 8080.
func withFirewalls(t *testing.T, story func(*testbed.Node), stores ...testbed.Store) {
	t.Helper()
	testbed.Each(t, func(n *testbed.Node) {
		n.Sh(`packages=` + runtimesDir + `/firewalls
			for dir in etc usr/bin usr/lib usr/share; do
				mkdir -p /run/overlay/$dir/{upper,work}
				mount -t overlay overlay -o lowerdir=$packages/$dir:/$dir,upperdir=/run/overlay/$dir/upper,workdir=/run/overlay/$dir/work /$dir
			done
			cp -a $packages/usr/sbin/. /usr/sbin; cp -a $packages/lib/. /usr/lib/
			cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
			sed -i 's/^IPT_SYSCTL=.*/IPT_SYSCTL=/' /etc/default/ufw`)
		n.Add(n.Pod("web"), testbed.Map(8080, 80), testbed.Map(8080, 80).UDP(), testbed.DualStack)
		story(n)
	}, stores...)
}

// followRemedy has explain watch the client fail, and pastes its commands, which must start with the tool's name.
func followRemedy(n *testbed.Node, target testbed.Target, code, tool string) {
	n.Helper()
	n.Client.Expect(target, testbed.Nobody)
	process := n.Spawn([]string{testbed.Shim, "explain", fmt.Sprintf("%d/%s", target.Port, target.Network), "--json", "--wait", "1m"})
	done := make(chan testbed.Reply, 1)
	go func() { done <- process.Wait() }()
	for ; len(done) == 0; time.Sleep(pause) {
		n.Client.Ask(target, pause)
	}
	verdict := testbed.Decode[struct {
		Verdict struct {
			Code, Evidence string
			Commands       []string
		}
	}](n, (<-done).Stdout).Verdict
	script := strings.Join(verdict.Commands, "\n")
	if verdict.Code != code || !strings.HasPrefix(script, tool+" ") {
		n.Fatalf("want %s and a command for %s, got %+v", code, tool, verdict)
	}
	n.Sh("PATH=$PATH:" + testbed.ProductDir + "\n" + script)
	n.Client.Expect(target, "web:80")
}

func TestRemedyUnderUfw(t *testing.T) {
	withFirewalls(t, func(n *testbed.Node) {
		web := testbed.TCP(8080)
		// What an operator tries first does not help.
		n.Sh("ufw --force enable; ufw allow 8080")
		n.Contains(n.Command("doctor").Stdout, "forward-drop", "ufw route")
		followRemedy(n, web, "dropped", "ufw")
		followRemedy(n, web.At(testbed.NodeV6), "dropped", "ufw")

		n.Sh("ufw default reject routed")
		followRemedy(n, testbed.UDP(8080), "dropped", "ufw")

		n.Sh("ufw route deny proto tcp to 10.88.0.2 port 80")
		followRemedy(n, web, "dropped", "ufw")

		n.Sh("ufw reload")
		n.Client.Expect(web, "web:80")
	})
}

// startFirewalld gives it a message bus of its own, which starts no other service.
func startFirewalld(n *testbed.Node, backend string) {
	n.Helper()
	n.WriteFile("/run/dbus/bus.conf", `<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen>
		<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`, 0o644)
	n.Sh(`sed -i 's/^FirewallBackend=.*/FirewallBackend=` + backend + `/' /etc/firewalld/firewalld.conf
		dbus-daemon --config-file /run/dbus/bus.conf --fork`)
	n.Spawn([]string{"/usr/sbin/firewalld", "--nofork", "--nopid"})
	for deadline := time.Now().Add(patience); n.TrySh("firewall-cmd --state").Exit != 0; time.Sleep(pause) {
		if time.Now().After(deadline) {
			n.Fatal(n.Sh("cat /var/log/firewalld"))
		}
	}
	n.Command("repair").OK()
	n.Client.Expect(testbed.TCP(8080), "web:80")
	n.Command("explain", "8080").OK()
}

func TestRemedyUnderFirewalld(t *testing.T) {
	withFirewalls(t, func(n *testbed.Node) {
		web := testbed.TCP(8080)
		startFirewalld(n, "nftables")

		n.Sh("firewall-cmd --panic-on")
		followRemedy(n, web, "dropped", "firewall-cmd")

		n.Sh("firewall-cmd --direct --add-rule ipv4 filter FORWARD 0 -d 10.88.0.2 -p udp --dport 80 -j REJECT")
		followRemedy(n, testbed.UDP(8080), "dropped", "firewall-cmd")

		// Without its exception for translated connections, the zone decides.
		const noException = `nft delete rule inet firewalld filter_FORWARD handle $(nft -a list chain inet firewalld filter_FORWARD | awk '/status dnat/ {print $NF}')`
		n.Sh(noException)
		followRemedy(n, web, "dropped", "firewall-cmd")
		n.Sh(noException)
		n.Client.Expect(web, "web:80")
	}, testbed.IptablesNFT, testbed.Nftables)
}

func TestRemedyUnderFirewalldOnIptables(t *testing.T) {
	withFirewalls(t, func(n *testbed.Node) {
		web := testbed.TCP(8080)
		startFirewalld(n, "iptables")

		n.Sh("firewall-cmd --panic-on")
		followRemedy(n, web, "dropped", "firewall-cmd")

		n.Sh("firewall-cmd --add-forward-port port=8080:proto=tcp:toport=9")
		followRemedy(n, web, "diverted", "firewall-cmd")

		n.Sh("firewall-cmd --direct --add-rule ipv4 mangle FORWARD 0 -p tcp -j DROP")
		followRemedy(n, web, "dropped", "firewall-cmd")
	}, testbed.Legacy)
}
