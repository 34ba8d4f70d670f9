// Package wrapper tests iptables-shim: around the real reference plugins, and as the iptables command.
package wrapper

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	firstAddress = "10.99.0.2"
	lease        = "/var/lib/cni/networks/pods/" + firstAddress
	pendingDir   = testbed.DataDir + "/wrapped-pending"
)

var (
	wrapper  = testbed.Plugin(testbed.Wrapper)
	firewall = wrapping(`"type": "firewall", "backend": "iptables"`)
	web      = testbed.Map(8080, 80)
)

func wrapping(members string) testbed.Option { return testbed.Config(`"delegate": {` + members + `}`) }

// masquerading is bridge or ptp as the first plugin of a chain.
func masquerading(plugin string) testbed.Option {
	return testbed.Config(fmt.Sprintf(`"prevResult": null, "delegate": {"type": %q, "isGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "subnet": "10.99.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`, plugin))
}

func isLeased() bool {
	_, err := os.Stat(lease)
	return err == nil
}

func pending(n *testbed.Node) int {
	files, _ := os.ReadDir(pendingDir)
	n.Logf("pending: %v", files)
	return len(files)
}

func onIptables(t *testing.T, story func(*testbed.Node)) {
	t.Helper()
	testbed.Each(t, story, testbed.Legacy, testbed.IptablesNFT)
}

// script installs a delegate for what no real plugin can be made to do or show.
func script(n *testbed.Node, body string) []testbed.Option {
	n.WriteFile("/opt/plugins/script", "#!/bin/sh\n"+body+"\n", 0o755)
	return []testbed.Option{wrapper, wrapping(`"type": "script"`), testbed.Env("CNI_PATH", "/opt/plugins")}
}

func TestWrappedConflistsRunFromAContainerWithBrokenIptables(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"wrapped-bridge", "wrapped-ptp"} {
		t.Run(name, func(t *testing.T) {
			onIptables(t, func(n *testbed.Node) {
				n.KubeletUses(n.Store)
				pod, container := n.BarePod("a"), n.InContainer(testbed.Broken)
				cnitool := func(verb string) {
					n.Helper()
					n.Exec([]string{testbed.Cnitool, verb, name, pod.Netns}, container,
						testbed.Env("NETCONFPATH", testbed.CheckoutDir+"/conf"), testbed.Env("CNI_PATH", testbed.ProductDir+":"+testbed.PeerDir),
						testbed.Env("CAP_ARGS", `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}`)).OK()
				}
				cnitool("add")
				pod.Serve("", 80, "a")
				n.Client.Expect(testbed.TCP(8080), "a")
				n.Client.Serve("", 80, "outside")
				testbed.Equal(n, "the pod's source", pod.SeenAs(testbed.TCP(80).At(testbed.ClientV4)), testbed.NodeV4)
				n.Contains(n.Rules(n.Store), firstAddress)
				if name == "wrapped-bridge" { // stock's own CHECK fails for a pod without IPv6
					cnitool("check")
				}
				for _, verb := range []string{"status", "del", "gc"} {
					cnitool(verb)
					if verb == "del" {
						n.Lacks(n.Rules(), firstAddress)
					}
				}
				testbed.Equal(n, "pending teardowns", pending(n), 0)
				n.Lacks(n.Sh("ls /run/portmap-shim"), "links")
			})
		})
	}
}

func TestDelegateGetsTheOuterKeysOnEveryVerb(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		call := append(script(n, `cat >/run/seen; echo "$CNI_COMMAND $CNI_CONTAINERID $CNI_NETNS $CNI_ARGS" >/run/env
			readlink "${PATH%%:*}/ip6tables-save" >>/run/env; echo its log >&2; echo '{"its": "result"}'`),
			web, wrapping(`"type": "script", "Name": "inner", "own": 1`), testbed.Env("CNI_ARGS", "K=v"),
			testbed.Config(`"logLevel": "info", "cni.dev/valid-attachments": [{"containerID": "kept", "ifname": "eth0"}]`))
		pod := n.Pod("a")
		for _, verb := range []testbed.Verb{testbed.Add, testbed.Check, testbed.Del, testbed.GC, testbed.Status} {
			reply := n.Call(verb, pod, call...).OK()
			n.Contains(reply.Stderr, "its log")
			n.Contains(n.Sh("cat /run/env"), string(verb), "/usr/sbin/xtables-nft-multi")
			seen := n.Sh("cat /run/seen")
			n.Contains(seen, `"name":"pods"`, `"cniVersion":"1.1.0"`, `"own":1`, pod.IPv4, `"hostPort":8080`, `"containerID":"kept"`)
			n.Lacks(seen, "inner", "logLevel", "delegate")
			if verb == testbed.Add {
				testbed.Equal(n, "result", reply.Stdout, "{\"its\": \"result\"}\n")
				n.Contains(n.Sh("cat /run/env"), pod.ID+" "+pod.Netns+" K=v")
			}
		}
		n.Contains(n.Call(testbed.Version, nil, wrapper).OK().Stdout, `"0.3.1"`, `"1.1.0"`)
	})
}

func TestDelegatesErrorPassesThroughAndItsAddRunsOnce(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		call := script(n, `echo $CNI_COMMAND >>/run/calls; echo '{"code": 51, "msg": "no uplink"}'; exit 1`)
		for _, verb := range []testbed.Verb{testbed.Add, testbed.Check, testbed.GC, testbed.Status} {
			n.Call(verb, n.Ghost(string(verb)), call...).Refused(51, "no uplink")
		}
		testbed.Equal(n, "calls", n.Sh("cat /run/calls"), "ADD\nCHECK\nGC\nSTATUS\n")
	})
}

func TestAFailedAddNamesTheCauseThatTheDelegateHides(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		release := n.HoldLock()
		n.Call(testbed.Add, pod, wrapper, firewall, testbed.Config(`"timeout": "5s"`)).Refused(11, "lock-timeout", "PID 1")
		release()
		n.Install(testbed.Broken)
		n.Call(testbed.Add, pod, wrapper, firewall).Refused(999, "binary-broken", testbed.BrokenLibrary)
	})
}

func TestABadDelegateIsRefusedAndStillDeleted(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Ghost("a")
		for _, delegate := range []string{`null`, `"bridge"`, `{}`, `{"type": 3}`, `{"type": "../bin/sh"}`, `{"type": "iptables-shim"}`} {
			config := testbed.Config(`"delegate": ` + delegate)
			n.Call(testbed.Add, pod, wrapper, config).Refused(7, "delegate")
			n.Contains(n.Del(pod, wrapper, config).Stderr, "invalid-config")
		}
		testbed.Equal(n, "pending teardowns", pending(n), 0)
		n.Call(testbed.Add, pod, wrapper, wrapping(`"type": "absent"`)).Refused(999, "binary-missing", `"absent"`)
		n.Call(testbed.Status, nil, wrapper, wrapping(`"type": "absent"`)).Refused(50, "binary-missing")
	})
}

func TestWrappedPluginWaitsOutTheLock(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod, release := n.Pod("a"), n.HoldLock()
		adding := n.Start(testbed.Add, pod, wrapper, firewall)
		n.Sh("until grep -q -- '-> FLOCK' /proc/locks; do sleep 0.02; done")
		release()
		adding.Wait().OK()
		testbed.Equal(n, "rules for the pod", strings.Count(n.Rules(), pod.IPv4), 2)
	})
}

func TestWrappedPluginUsesTheHostRoot(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, wrapper, firewall, testbed.Config(`"hostRoot": "/opt/host"`), testbed.Via("unshare", "--mount", "--pid", "--fork", "--mount-proc",
			"sh", "-ec", `mkdir /opt/host; mount --rbind / /opt/host; mount -t tmpfs tmpfs /usr/sbin; "$@"`, "-"))
		testbed.Equal(n, "legacy holds the pod", n.Holds(pod, testbed.Legacy), true)
	})
}
