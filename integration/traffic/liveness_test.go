package traffic

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// hideAddress does what gVisor does after ADD: the address leaves the interface, and the pod still answers at it.
func hideAddress(n *Node, name, address, gateway string) {
	n.Helper()
	n.Sh(fmt.Sprintf(`ip -n %s address flush dev eth0; ip -n %[1]s route add local %s dev lo
		ip -n %[1]s link set lo up; ip -n %[1]s route replace default via %[3]s dev eth0 onlink`, name, address, gateway))
}

func TestPodThatHasLostItsAddressesIsListedAndRestored(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web, DualStack)
		hideAddress(n, "a", pod.IPv4, "10.88.0.1")
		n.ReloadFirewall()

		Equal(n, "list", states(n), "8080 missing")
		repair(n)
		n.Client.Expect(TCP(8080), "a:80")
	})
}

func TestSandboxedPodWithNoRecordKeepsThePortsThatANewPodLeaves(t *testing.T) {
	Run(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web, Map(9090, 80), Stock)
		hideAddress(n, "a", pod.IPv4, "10.88.0.1")

		n.Add(n.Pod("b"), web)
		repair(n)

		n.Client.Expect(TCP(8080), "b:80")
		n.Client.Expect(TCP(9090), "a:80")
	})
}

func TestMacvlanPodWithNoRecordKeepsThePortsThatANewPodLeaves(t *testing.T) {
	Run(t, func(n *Node) {
		pod := n.BarePod("a")
		n.Sh(`ip link add m0 link lan0 up type macvlan mode bridge; ip address add 10.77.0.1/24 dev m0
			ip link add eth0 link lan0 netns a type macvlan mode bridge; ip -n a link set eth0 up
			ip -n a address add 10.77.0.2/24 dev eth0; ip -n a route add default via 10.77.0.1`)
		pod.Serve("", 80, "a")
		n.Add(pod, web, Map(9090, 80), Stock, Config(`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.77.0.2/24"}]}`))

		n.Add(n.Pod("b"), web, Config(`"backend": "nftables"`))
		repair(n)

		n.Client.Expect(TCP(8080), "b:80")
		n.Client.Expect(TCP(9090), "a")
	})
}

func TestRepairFinishesARepeatedAddThatWasKilled(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		filterRestore(n, "kill -KILL $PPID")
		Equal(n, "exit status", n.Call(Add, pod, Map(8081, 80)).Exit, -1)
		n.Install(LegacyDefault)
		n.Contains(states(n), "8081 missing")

		repair(n)

		n.Client.Expect(TCP(8081), "a:80")
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestStocksPodIsRestoredWhereverItsRuntimeKeepsIt(t *testing.T) {
	for name, setUp := range map[string]string{
		"under Multus":                     "mkdir /var/lib/cni/multus; mv /var/lib/cni/results /var/lib/cni/multus",
		"under cri-dockerd":                "mkdir /var/lib/cni/cache; mv /var/lib/cni/results /var/lib/cni/cache",
		"in the runtime's mount namespace": "umount -l /run/netns/a",
	} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(n *Node) {
				deployStock(n).Launch("a", 8080)
				n.Sh(setUp)
				Equal(n, "list", states(n), "8080 live")

				n.ReloadFirewall()
				repair(n)
				n.Client.Expect(TCP(8080), "a")
			})
		})
	}
}

func TestTheClockDoesNotSayHowNewStocksPodIs(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Pod("older"), web)
		deployStock(n).Launch("newer", 8080)
		n.Sh("touch -d '1 year ago' /var/lib/cni/results/*")
		n.ReloadFirewall()

		repair(n)

		n.Client.Expect(TCP(8080), "newer")
	})
}

// A node that is a container keeps its boot ID, and may get its namespace's inode and its links' indexes again.
func TestRecordOfAnEarlierStartOfTheNodeIsDead(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Pod("a"), web)
		n.ReloadFirewall()
		n.Sh(`sed -i -E 's/"nodeCookie":/&1/' ` + DataDir + "/records/*")

		n.Contains(repair(n), "earlier boot")
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestRepairDoesNotUndoAGCThatNamedAnotherDataFolder(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Pod("a"), web)
		n.Call(GC, nil, Config(`"dataDir": "/var/lib/elsewhere", "cni.dev/valid-attachments": []`)).OK()

		repair(n)

		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestFenceOutlivesItsFiles(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, web)
		n.Install(Broken)
		n.Del(old, web)
		old.Kill()
		n.Add(n.Successor("heir", old))
		n.Sh("find /var/lib/cni -type f -delete")

		n.Command("repair")
		n.Client.Expect(TCP(8080), Nobody)

		n.Install(LegacyDefault)
		repair(n)
		n.Lacks(n.Rules(), old.ID, "fence")
	})
}

func TestCheckFailsWhileAnotherPodsRulesTakeThePort(t *testing.T) {
	Each(t, func(n *Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		n.Add(older, web)
		n.Add(newer, web)
		n.Call(Check, newer, web).OK()
		n.Call(Check, older, web).Refused(999, newer.ID, "8080/tcp")

		newer.Kill()
		n.Call(Check, older, web).Refused(999, newer.ID)
		repair(n)
		n.Call(Check, older, web).OK()
	})
}
