package explain

import (
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestAPortThatIsNotMappedGetsWhatIsNear(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		explain(n, "8080").says("no-mapping", "8080/tcp", "CRI-O")
		n.Self.Serve("", 2222, "daemon")
		explain(n, "2222").says("no-mapping", "PID 1", "[::]:2222/tcp")

		n.Add(n.Pod("a"), web.UDP().On(testbed.NodeSecondV4))
		explain(n, "8080").says("no-mapping", testbed.NodeSecondV4+":8080/udp")
		explain(n, testbed.NodeV4+":8080/udp").says("no-mapping", testbed.NodeSecondV4+":8080/udp")
		explain(n, "80/udp").says("no-mapping", "container port")
		watchWhile(n, func() { n.Client.Ask(testbed.UDP(8080), time.Millisecond) }, "8080/udp", "--wait", "2s").
			says("no-mapping", "connected to "+testbed.NodeV4, "only at "+testbed.NodeSecondV4)
	})
}

func TestAConflistThatDoesNotPassThePortsIsNamedWithThePod(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WriteFile(testbed.DeployedConflist, strings.Replace(testbed.StockConflist, `"portMappings": true`, "", 1), 0o644)
		d.Launch("a", 8080)
		n.Client.Expect(webPort, testbed.Nobody)
		r := explain(n, "8080", "--conf-dir", testbed.DeployedConfDir).says("no-mapping", "asked for it", "portmap lacks the portMappings capability")
		n.Contains(r.Verdict.Remedy, `"portMappings": true`)
	})
}

func TestAMultusThatDoesNotPassThePortsIsNamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile("/run/net.d/00-multus.conf", `{"cniVersion": "1.0.0", "name": "multus", "type": "multus", "delegates": [`+testbed.StockConflist+`]}`, 0o644)
		explain(n, "8080", "--conf-dir", "/run/net.d").says("no-mapping", "00-multus.conf", "multus lacks the portMappings capability")
	})
}

func TestTheNetworkThatContainerdRunsForLoopbackIsNotBlamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile("/run/net.d/lo.conflist", `{"cniVersion": "0.3.1", "name": "cni-loopback", "plugins": [{"type": "loopback"}]}`, 0o644)
		n.Exec([]string{testbed.Cnitool, "add", "cni-loopback", n.BarePod("a").Netns},
			testbed.Env("NETCONFPATH", "/run/net.d"), testbed.Env("CNI_PATH", testbed.PeerDir), testbed.Env("CNI_IFNAME", "lo"),
			testbed.Env("CAP_ARGS", `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}`)).OK()
		n.Lacks(explain(n, "8080").says("no-mapping").Verdict.Evidence, "cni-loopback")
	})
}
