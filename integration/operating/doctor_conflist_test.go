package operating

import (
	"fmt"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestDoctorFindsMistakesInAConflist(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for _, c := range []struct {
			plugin, severity, code string
			parts                  []string
		}{
			{`{"type": "portmap-shim"}`, "error", "no-port-mappings", []string{"10-pods.conflist", "portMappings"}},
			{`{"type": "portmap", "capabilities": {"portmappings": true}}`, "error", "no-port-mappings", nil},
			{`{"type": "iptables-shim", "delegate": ` + shim + `}`, "error", "no-port-mappings", []string{"iptables-shim lacks"}},
			{`{"type": "bridge"}`, "warning", "no-port-mappings", nil},
			{`{"type": "flannel"}`, "error", "plugin-missing", []string{`"flannel"`, testbed.PeerDir}},
			{`{"type": "bridge", "ipam": {"type": "whereabouts"}}`, "error", "plugin-missing", []string{`"whereabouts"`}},
			{`{"type": "iptables-shim", "delegate": {"type": "calico"}}`, "error", "plugin-missing", []string{`"calico"`}},
			{`{"type": "iptables-shim", "delegate": {"type": "ptp", "iptablesMode": "nft"}}`, "warning", "mistyped-key", []string{"inside"}},
			{`{"type": "iptables-shim"}`, "error", "bad-value", []string{"delegate"}},
			{shimWith(`"markMasqBit": 99`), "error", "bad-value", []string{"markMasqBit 99"}},
			{shimWith(`"timeout": 30`), "error", "bad-value", []string{"timeout 30"}},
			{shimWith(`"dataDir": "/tmp"`), "error", "bad-value", []string{"dataDir"}},
			{shimWith(`"hostRoot": "/hots"`), "warning", "bad-value", []string{`"/hots" does not exist`}},
			{shimWith(`"teardownTimout": "5s"`), "warning", "mistyped-key", []string{`"teardownTimout"`, `"teardownTimeout"`}},
			{shimWith(`"iptables_mode": "nft"`), "warning", "mistyped-key", []string{`"iptablesMode"`}},
			{shimWith(`"externalSetMarkChain": "KUBE-MARK-MASQ"`), "error", "mark-chain-missing", []string{"KUBE-MARK-MASQ"}},
			{shim + ",\n  ", "error", "unreadable-conflist", []string{"line 2, column 3"}},
		} {
			writeConflist(n, c.plugin)
			doctor(n).finds(c.severity, c.code, c.parts...)
		}
	})
}

func TestDoctorAcceptsAConflistAsPeopleTypeIt(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("iptables-nft -t nat -N KUBE-MARK-MASQ")
		writeConflist(n, "{\r\n\t\"Type\": \"portmap-shim\",\r\n\t\"Capabilities\": {\"portMappings\": true}, \"SNAT\": true, \"note\": \"x\",\r\n"+
			"\t\"LogLevel\": \"DEBUG\", \"externalSetMarkChain\": \"KUBE-MARK-MASQ\"}")
		n.WriteFile(confDir+"/99-lo.conf", `{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}`, 0o644)
		n.WriteFile(confDir+"/10-pods.conflist.bak", "not JSON", 0o644)
		testbed.Equal(n, "findings", fmt.Sprint(doctor(n).Findings), "[]")
	})
}

func TestDoctorFindsAPluginThatDoesNotSpeakTheListsVersion(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile(confDir+"/10.conflist", `{"cniVersion": "1.2.0", "name": "pods", "plugins": [{"type": "ptp"}, `+shim+`]}`, 0o644)
		doctor(n).finds("error", "plugin-version", `"1.2.0"`, testbed.PeerDir+"/ptp", "1.1.0")
	})
}

func TestDoctorFindsThePluginAtTheHeadOfItsChain(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile(confDir+"/10.conflist", `{"cniVersion": "1.1.0", "name": "pods", "plugins": [`+shim+`, {"type": "ptp"}]}`, 0o644)
		doctor(n).finds("warning", "bad-value", "first plugin")
	})
}

func TestDoctorSaysWhyAPluginDoesNotRun(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.WriteFile("/opt/cni/bin/bridge", "", 0o644)
		writeConflist(n, `{"type": "bridge"}`)
		n.Contains(n.Command("doctor", "--conf-dir", confDir).Stdout, "plugin-missing", "permission denied")
	})
}

func TestDoctorFindsUnwrappedPluginsThatWouldFailHere(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.KubeletUses(testbed.IptablesNFT)
		writeConflist(n, `{"type": "bridge", "ipMasq": true}`, `{"type": "firewall"}`, `{"type": "portmap", "capabilities": {"portMappings": true}}`)
		doctor(n).lacks("unwrapped-plugin")

		r := doctor(n, n.InContainer(testbed.Broken))
		r.finds("error", "unwrapped-plugin", "bridge runs", "portmap-shim install", testbed.BrokenLibrary)
		r.finds("error", "unwrapped-plugin", "firewall runs")
		r.finds("error", "unwrapped-plugin", "portmap runs")
		r.lacks("no-usable-iptables")
		doctor(n, n.InContainer(testbed.LegacyOnly)).finds("error", "unwrapped-plugin", "legacy mode")
		doctor(n, n.InContainer(testbed.Empty)).finds("error", "unwrapped-plugin", "there is none")

		writeConflist(n, `{"type": "bridge"}`, `{"type": "iptables-shim", "delegate": {"type": "firewall"}}`, shim)
		doctor(n, n.InContainer(testbed.Broken)).lacks("unwrapped-plugin")
	})
}

func TestDoctorKnowsTheShimUnderStocksName(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("mkdir -p /opt/cni/bin; cp " + testbed.Shim + " /opt/cni/bin/portmap; cp " + testbed.PeerDir + "/loopback /opt/cni/bin")
		writeConflist(n, `{"type": "portmap", "capabilities": {"portMappings": true}}`)
		n.Exec([]string{testbed.Shim, "doctor", "--conf-dir", confDir}, n.InContainer(testbed.Broken)).OK()
	})
}

func TestDoctorIsQuietAboutAnIPAMThatIsBuiltIn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		writeConflist(n, `{"type": "loopback", "ipam": {"type": "azure-cns"}}`, shim)
		doctor(n).lacks("plugin-missing")
	})
}

func TestDoctorIsQuietAboutAnInternalNetworkBesideOneThatMapsPorts(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		writeConflist(n, shim)
		n.WriteFile(confDir+"/nerdctl-internal.conflist", `{"cniVersion": "1.0.0", "name": "internal", "plugins": [{"type": "bridge"}, {"type": "firewall"}]}`, 0o644)
		doctor(n).lacks("no-port-mappings")
	})
}
