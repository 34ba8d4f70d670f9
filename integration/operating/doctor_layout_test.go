package operating

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// doctorSearching runs doctor with no --bin-dir.
func doctorSearching(n *testbed.Node) report {
	n.Helper()
	r := testbed.Decode[report](n, n.Command("doctor", "--json", "--conf-dir", testbed.DeployedConfDir).Stdout)
	r.node = n
	return r
}

func TestDoctorSaysWhetherThisReleaseIsInstalled(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock()
		doctorSearching(n).finds("warning", "not-installed", testbed.DeployedBinDir+"/portmap", "portmap-shim install")
		n.Command("install", "--as-portmap", "--conf-dir", testbed.DeployedConfDir).OK()
		doctorSearching(n).lacks("not-installed", "outdated")

		for _, name := range []string{"portmap", "portmap-shim", "iptables-shim", "bridge"} {
			n.Sh("echo older >>" + testbed.DeployedBinDir + "/" + name)
			doctorSearching(n).finds("warning", "outdated", "/"+name, "--binaries-only")
		}
		n.Sh("cp " + testbed.StockPortmap + " " + testbed.DeployedBinDir)
		doctorSearching(n).finds("warning", "not-installed")
	})
}

func TestDoctorFindsABadKeyThatLeavesAPluginUnwrapped(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		n.WriteFile(testbed.DeployedConflist, strings.Replace(testbed.StockConflist, `"firewall"`, `"firewall", "timeout": 5`, 1), 0o644)
		n.Command("install", "--conf-dir", testbed.DeployedConfDir).OK()
		d.ForwardsThroughShim()
		doctorSearching(n).finds("warning", "bad-value", "firewall runs unwrapped", "timeout")
	})
}

func TestDoctorFindsANetworkNameThatRuntimesRefuse(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock()
		pod := n.BarePod("a")
		for name, works := range map[string]bool{"my net": false, "_pods": false, "réseau": false, strings.Repeat("n", 250): false, "Pods_1.a-b": true} {
			n.WriteFile(testbed.DeployedConflist, `{"cniVersion": "1.0.0", "name": "`+name+`", "plugins": [{"type": "loopback"}]}`, 0o644)
			added := n.Exec([]string{testbed.Cnitool, "add", name, pod.Netns}, testbed.Env("CNI_PATH", testbed.PeerDir), testbed.Env("NETCONFPATH", testbed.DeployedConfDir))
			testbed.Equal(n, "ADD works in "+name, added.Exit == 0, works)
			if r := doctorSearching(n); works {
				r.lacks("bad-network-name")
			} else {
				r.finds("error", "bad-network-name", "every ADD fails")
			}
		}
	})
}

func TestDoctorLooksInsideMultus(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		write := func(keys, mapper string) {
			n.WriteFile(confDir+"/00-multus.conf", `{"cniVersion": "1.1.0", "name": "multus", "type": "multus", `+keys+
				`"delegates": [{"cniVersion": "1.1.0", "name": "pods", "plugins": [{"type": "ptp"}, `+mapper+`]}]}`, 0o644)
		}
		const capable = `"capabilities": {"portMappings": true}, `
		write("", shim)
		doctor(n).finds("error", "no-port-mappings", "multus lacks")
		write(capable, `{"type": "portmap"}`)
		r := doctor(n)
		r.finds("error", "no-port-mappings", `delegate "pods": portmap lacks`)
		r.finds("warning", "not-installed")
		write(capable, shim)
		doctor(n).lacks("no-port-mappings", "not-installed")
	})
}

func TestDoctorFindsAWrappedBridgeInPodmansNetwork(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		writeConflist(n, `{"type": "iptables-shim", "delegate": {"type": "bridge"}}`, shim)
		n.Sh("cd " + confDir + "; mv *.conflist 87-podman.conflist")
		doctor(n).finds("warning", "bad-value", "do not see its subnet")
	})
}

func TestDoctorFindsSettingsThatCannotBeRead(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock()
		n.WritableSystem()
		n.WriteFile("/etc/containerd/config.toml", "version = 2\n", 0)
		limited := testbed.Via("setpriv", "--bounding-set", "-dac_override,-dac_read_search", "--inh-caps", "-all")
		n.Exec([]string{testbed.Shim, "install"}, limited).OK()
		doctor(n, limited).finds("warning", "unknown-layout", "/etc/containerd/config.toml")
	})
}
