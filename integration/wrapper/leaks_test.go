package wrapper

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestADelStaysPendingThoughRunIsFull(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Sh("mkdir /run/portmap-shim; mount -t tmpfs -o size=64k none /run/portmap-shim")
		pod := n.Pod("a")
		n.Add(pod, wrapper, firewall)
		n.Sh("cat /dev/zero >/run/portmap-shim/filler || true")
		// firewall's DEL passes over a command that fails.
		n.WriteFile("/usr/sbin/xtables-legacy-multi", "#!/bin/sh\ncase $* in --version) echo 'iptables v1.8.9 (legacy)' ;; *) exit 127 ;; esac\n", 0o755)

		n.Contains(n.Del(pod, wrapper, firewall).Stderr, "binary-broken")

		n.Install(testbed.LegacyDefault)
		n.Command("repair").OK()
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestAClockSetBackBeforeTheDelDoesNotDropIt(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Add(pod, wrapper, firewall)
		n.Sh(`sed -i -E 's/"time":"[0-9]{4}/"time":"2999/' ` + testbed.DataDir + "/{records,wrapped}/*")
		n.Install(testbed.Broken)
		n.Del(pod, wrapper, firewall)
		n.Install(testbed.LegacyDefault)

		n.Command("repair").OK()

		n.Lacks(n.Rules(), "-A CNI-FORWARD -s "+pod.IPv4)
	})
}

func TestAWrappedTeardownIsNotFinishedFromAnotherNetworkNamespace(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leaveFirewallPending(n, pod)

		n.Exec([]string{"unshare", "--net", testbed.Shim, "repair"})

		n.Command("repair").OK()
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestWrappedPortmapGetsAPortThatIsFencedThoughNoFileHasTheAddress(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		old := n.Pod("old")
		n.Add(old, web)
		n.Install(testbed.Broken)
		n.Del(old, web)
		old.Kill()
		heir, again := n.Successor("heir", old), n.Pod("again")
		again.ID = old.ID
		n.Add(again, testbed.Map(9090, 80)) // at another address; it cancels the pending teardown
		n.Install(testbed.LegacyDefault)

		n.Add(heir, wrapper, wrapping(`"type": "portmap"`), web)
		n.Client.Expect(testbed.TCP(8080), "heir:80")
	})
}

func TestWrappedPortmapsStuckRulesAreFenced(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		old, portmap := n.Pod("old"), wrapping(`"type": "portmap"`)
		n.Add(old, wrapper, portmap, web)
		n.Install(testbed.Broken)
		n.Del(old, wrapper, portmap, web)
		old.Kill()
		heir := n.Successor("heir", old)

		n.Client.Expect(testbed.TCP(8080), testbed.Nobody)
		n.Call(testbed.Add, heir, wrapper, portmap, web).Refused(11, "8080/tcp")

		n.Install(testbed.LegacyDefault)
		n.Add(heir, wrapper, portmap, web)
		n.Command("repair").OK()
		n.Client.Expect(testbed.TCP(8080), "heir:80")
	})
}
