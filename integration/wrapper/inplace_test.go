package wrapper

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// chain is a node whose network has bridge, portmap and firewall, in nerdctl's order.
type chain struct{ testbed.Deployment }

const ipam = `"ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}`

func deployChain(n *testbed.Node, bridgeKeys string) chain {
	c := chain{n.DeployStock()}
	c.setPlugins(`{"type": "bridge", "isDefaultGateway": true, ` + ipam + `, ` + bridgeKeys + `},
		{"type": "portmap", "capabilities": {"portMappings": true}}, {"type": "firewall"}`)
	n.Client.Serve("", 443, "outside")
	return c
}

func (c chain) setPlugins(plugins string) {
	c.WriteFile(testbed.DeployedConflist, `{"cniVersion": "1.1.0", "name": "pods", "plugins": [`+plugins+`]}`, 0o644)
}

func (c chain) install() { c.Command("install", "--conf-dir", testbed.DeployedConfDir).OK() }

func (c chain) runtime(verb string, pod *testbed.Pod, options ...testbed.Option) testbed.Reply {
	return c.Exec([]string{testbed.Cnitool, verb, testbed.Network, pod.Netns},
		append(options, testbed.Env("CNI_PATH", testbed.DeployedBinDir), testbed.Env("NETCONFPATH", testbed.DeployedConfDir))...)
}

func (c chain) expectWayOut(pod *testbed.Pod) {
	c.Helper()
	testbed.Equal(c.Node, "the pod's source", pod.SeenAs(testbed.TCP(443).At(testbed.ClientV4)), testbed.NodeV4)
}

func (c chain) expectNothingLeft() {
	c.Helper()
	c.Lacks(c.Rules()+c.Sh("nft list ruleset"), firstAddress)
	testbed.Equal(c.Node, "the address is reserved", isLeased(), false)
	testbed.Equal(c.Node, "pending teardowns", pending(c.Node), 0)
}

// programs returns the base names of those that the runtime's call runs.
func (c chain) programs(verb string, pod *testbed.Pod) string {
	c.runtime(verb, pod, testbed.Via("strace", "-f", "-o", "/run/trace", "-e", "trace=execve")).OK()
	return strings.TrimSpace(c.Sh(`grep -oP 'execve\("(/opt/cni/bin/)?\K[^"]*' /run/trace | sed 's|^/.*/||' | xargs`))
}

func TestWholeChainWorksFromAContainerWithBrokenIptables(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		n.KubeletUses(n.Store)
		c.install()
		pod, container := n.BarePod("a"), n.InContainer(testbed.Broken)
		for _, verb := range []string{"add", "check", "status"} {
			c.runtime(verb, pod, container).OK()
		}
		c.expectWayOut(pod)
		c.runtime("del", pod, container).OK()
		c.expectNothingLeft()
	})
}

func TestWholeChainFreesTheAddressWhenTheNodesIptablesIsBroken(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.install()
		pod := c.Launch("a", 8080)
		n.Install(testbed.Broken)
		c.Retire(pod, 8080)
		testbed.Equal(n, "the address is reserved", isLeased(), false)
		n.Contains(n.Log(), testbed.BrokenLibrary)

		// The original finishes the teardown, also once it has its name back.
		n.Command("uninstall", "--conf-dir", testbed.DeployedConfDir).OK()
		n.Install(testbed.NFTDefault)
		n.Command("repair").OK()
		c.expectNothingLeft()
	})
}

func TestACallThatNeedsNoIptablesBecomesTheOriginal(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": false`)
		c.setPlugins(`{"type": "bridge", ` + ipam + `}`)
		c.install()
		pod := n.BarePod("a")
		testbed.Equal(n, "programs", c.programs("add", pod), "cnitool bridge portmap-shim.d/bridge host-local")
		testbed.Equal(n, "the log", n.Log(), "")
		for _, verb := range []string{"", "VERSION"} {
			ask := func(dir string) string {
				reply := n.Exec([]string{dir + "/firewall"}, testbed.Env("CNI_COMMAND", verb)).OK()
				return reply.Stdout + reply.Stderr
			}
			testbed.Equal(n, "the answer to "+verb, ask(testbed.DeployedBinDir), ask(testbed.PeerDir))
		}
	})
}

func TestTheOriginalRunsIptablesDirectlyAndNoMoreOftenThanUnderStock(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.setPlugins(`{"type": "bridge", "ipMasq": true, ` + ipam + `}, {"type": "firewall"}`)
		count := func(name string) (runs [2]int) {
			pod := n.BarePod(name)
			for i, verb := range []string{"add", "del"} {
				programs := c.programs(verb, pod)
				runs[i] = strings.Count(programs, "tables")
			}
			return runs
		}
		count("first")
		stocks := count("stocks")
		c.install()
		count("probe")
		if ours := count("ours"); ours[0] > stocks[0] || ours[1] >= stocks[1] {
			n.Errorf("ADD and DEL run iptables %v times, and under stock %v", ours, stocks)
		}
	})
}

func TestTheWrapperRemovesEveryCopyOfTheReferenceFirewallsRules(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.install()
		pod := n.BarePod("a")
		c.runtime("add", pod).OK()
		n.Sh("for copy in 2 3; do iptables -A CNI-FORWARD -s " + firstAddress + " -j ACCEPT; done")

		n.Lacks(c.programs("del", pod), "portmap-shim.d/firewall")
		c.expectNothingLeft()
	})
}

func TestAnotherProgramNamedFirewallGetsItsDel(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		n.Sh("rm " + testbed.DeployedBinDir + "/firewall")
		n.WriteFile(testbed.DeployedBinDir+"/firewall",
			"#!/bin/sh\necho $CNI_COMMAND >>/run/verbs\nexec "+testbed.PeerDir+"/firewall\n", 0o755)
		c.install()
		pod := n.BarePod("a")
		c.runtime("add", pod).OK()
		c.runtime("del", pod).OK()

		n.Contains(n.Sh("cat /run/verbs"), "ADD\nDEL")
		c.expectNothingLeft()
	})
}

func TestWrappedChainWorksWhereverStocksDoes(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		keys, node string
		noFirewall bool
	}{
		"no iptables at all":          {node: "rm /usr/sbin/ip*tables*", noFirewall: true},
		"the nftables back end":       {keys: `, "ipMasqBackend": "nftables"`},
		"only the other mode":         {node: "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT; rm /usr/sbin/*legacy*"},
		"no restore tool":             {node: "rm /usr/sbin/*-restore"},
		"a key that only we refuse":   {keys: `, "timeout": 5`},
		"no folder that can be noted": {node: "touch /run/portmap-shim"},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(n *testbed.Node) {
				node := deployChain(n, `"ipMasq": true`+c.keys)
				if c.noFirewall {
					node.setPlugins(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.99.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`)
				}
				n.Sh(c.node)
				for _, name := range []string{"stocks", "ours"} {
					pod := n.BarePod(name)
					node.runtime("add", pod).OK()
					node.expectWayOut(pod)
					node.runtime("check", pod).OK()
					node.runtime("del", pod).OK()
					n.Lacks(n.Rules()+n.Sh("nft list ruleset"), "10.99.0.")
					testbed.Equal(n, "pending teardowns", pending(n), 0)
					node.install()
				}
			})
		})
	}
}

func TestAPodFromBeforeTheInstallHasItsRulesInTheOtherMode(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		n.KubeletUses(testbed.Legacy)
		pod := n.BarePod("a")
		c.runtime("add", pod).OK()
		n.Contains(n.Rules(testbed.IptablesNFT), "CNI-FORWARD -s "+firstAddress, "POSTROUTING -s "+firstAddress)
		c.install()
		c.runtime("check", pod).OK()
		c.runtime("del", pod).OK()
		c.expectNothingLeft()
	})
}

func TestAHandWrittenWrapperAroundAWrappedPluginWrapsItOnce(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.setPlugins(`{"type": "iptables-shim", "iptablesMode": "legacy", "delegate": {"type": "bridge", "isDefaultGateway": true, "ipMasq": true, ` + ipam + `}}`)
		c.install()
		pod := c.Launch("a", 0)
		c.expectWayOut(pod)
		n.Contains(n.Rules(testbed.Legacy), firstAddress)
		testbed.Equal(n, "ADDs in the log", strings.Count(n.Log(), "ADD done"), 1)
		c.Retire(pod, 0)
		c.expectNothingLeft()
	})
}

func TestNodeKeysGoBesideThePluginsOwn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true, "iptablesMode": "legacy"`)
		c.install()
		c.Launch("a", 0)
		n.Contains(n.Rules(testbed.Legacy), "POSTROUTING -s "+firstAddress)
	})
}

func TestAFailureOfADirectIptablesIsGivenItsCause(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.install()
		c.Launch("a", 0)
		// The binary is unchanged, so what is known of it says that it works.
		broken := testbed.Via("unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec",
			`mount --bind /dev/null /usr/lib/*-linux-gnu/`+testbed.BrokenLibrary+`; "$@"`, "-")
		n.Call(testbed.Add, n.Pod("b"), testbed.Plugin(testbed.DeployedBinDir+"/firewall"), broken).Refused(999, "binary-broken", testbed.BrokenLibrary)
	})
}

// As flannel's plugin does, this one runs bridge with keys that no conflist shows.
func TestRepairRestoresTheRulesOfABridgeThatAnotherPluginRan(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"iptables", "nftables"} {
		t.Run(backend, func(t *testing.T) {
			onIptables(t, func(n *testbed.Node) {
				c := deployChain(n, `"ipMasq": true`)
				n.WriteFile(testbed.DeployedBinDir+"/outer", fmt.Sprintf(`#!/bin/sh
					echo '{"cniVersion": "1.1.0", "name": "pods", "type": "bridge", "isDefaultGateway": true,
						"ipMasq": true, "ipMasqBackend": %q, %s}' | "$CNI_PATH/bridge"`, backend, ipam), 0o755)
				c.setPlugins(`{"type": "outer"}`)
				c.install()
				pod := c.Launch("a", 0)
				n.ReloadFirewall()
				n.Contains(n.Command("doctor").Stdout, "the ipMasq rules of bridge are missing")
				n.Command("repair").OK()
				c.expectWayOut(pod)

				c.Retire(pod, 0)
				n.Command("repair").OK()
				c.expectNothingLeft()
			})
		})
	}
}

func TestCommandsUseTheIptablesThatIsOnTheRuntimesPathAlone(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.install()
		n.KubeletUses(testbed.Legacy)
		n.Sh("mkdir /opt/bundled; mv /usr/sbin/* /opt/bundled")
		pod := n.BarePod("a")
		c.runtime("add", pod, testbed.Env("PATH", "/opt/bundled")).OK()
		n.Lacks(n.Command("doctor").Stdout, "no-usable-iptables")
		n.Sh("iptables-legacy -t nat -F POSTROUTING")
		n.Command("repair").OK()
		n.Contains(n.Rules(testbed.Legacy), "POSTROUTING -s "+firstAddress)
	})
}

func TestNoRuleIsRestoredForAPodThatIsBeingDeleted(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		c := deployChain(n, `"ipMasq": true`)
		c.setPlugins(`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, ` + ipam + `}, {"type": "slow"}, {"type": "firewall"}`)
		n.WriteFile(testbed.DeployedBinDir+"/slow", `#!/bin/sh
			[ $CNI_COMMAND = ADD ] && exec sed -E 's/.*"prevResult":(\{.*\}),"type".*/\1/'
			echo >>/run/deleting; until [ -e /run/go ]; do sleep 0.02; done`, 0o755)
		before := c.Launch("before", 0)
		c.install()
		after, staying := c.Launch("after", 0), c.Launch("staying", 0)
		var dels []*testbed.Process
		for _, pod := range []*testbed.Pod{before, after} {
			dels = append(dels, n.Spawn([]string{testbed.Cnitool, "del", testbed.Network, pod.Netns},
				testbed.Env("CNI_PATH", testbed.DeployedBinDir), testbed.Env("NETCONFPATH", testbed.DeployedConfDir)))
		}
		n.Sh(`until [ "$(wc -l </run/deleting)" = 2 ]; do sleep 0.02; done`)
		n.ReloadFirewall()
		n.Command("repair").OK()

		n.Sh("touch /run/go")
		for _, del := range dels {
			del.Wait().OK()
		}
		n.Lacks(n.Rules(), "10.99.0.2", "10.99.0.3")
		c.expectWayOut(staying)
	})
}
