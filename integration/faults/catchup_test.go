package faults

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestASlowTeardownIsFinished(t *testing.T) {
	table(t, Legacy, map[string]Verb{"by ADDs that are as slow": Add, "by STATUS": Status}, func(n *Node, verb Verb) {
		web := n.Ghost("web")
		strand(n, web, port80)
		beforeRestore(n, "iptables", "sleep 0.8")

		eventually(n, "the teardown finishes", func() bool {
			n.Call(verb, n.Ghost(fmt.Sprint("other", len(n.Log()))), Map(9090, 80)).OK()
			return pendingCount() == 0
		})

		expectIn(n, web, nowhere)
	})
}

func TestATeardownIsNotFinishedFromAnotherNetworkNamespace(t *testing.T) {
	const withLink = "ip link add elsewhere up type bridge; "
	table(t, Legacy, map[string][2]string{
		"this release's file":      {":", withLink},
		"the first release's file": {`sed -i -E 's/,"node":\{[^}]*\}//' ` + pendingDir + "/*", ""},
	}, func(n *Node, setUp [2]string) {
		web := n.Ghost("web")
		strand(n, web, port80)
		n.Sh(setUp[0])
		elsewhere := Via("unshare", "--net", "sh", "-ec", "PATH=$PATH:"+ToolDir+"; "+setUp[1]+`exec "$@"`, "-")

		n.Contains(n.Exec([]string{Shim, "repair", "--host-root=/"}, elsewhere).Stdout, "another network namespace")
		n.Call(Status, nil, elsewhere)
		n.Del(web, elsewhere)
		Equal(n, "pending teardowns", pendingCount(), 1)

		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestATeardownStaysPendingAndFencedWhileAStoreCannotBeRead(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, port80)

		n.Del(web, append(bare, Without("net_raw"))...)
		n.Call(Status, nil, Without("net_raw"))

		Equal(n, "pending teardowns", pendingCount(), 1)
		n.Client.Expect(TCP(8080), Nobody)
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestTheLatestCallCountsWhicheverDataFolderItNames(t *testing.T) {
	usual, other := Config(`"dataDir": null`), Config(`"dataDir": "/opt/other"`)
	table(t, Legacy, map[string][2]Option{"to another": {usual, other}, "from another": {other, usual}}, func(n *Node, dirs [2]Option) {
		deleted, moved, portless, stuck := n.Pod("deleted"), n.Pod("moved"), n.Pod("portless"), n.Pod("stuck")
		for i, pod := range []*Pod{deleted, moved, portless} {
			n.Add(pod, Map(8080+i, 80), dirs[0])
		}
		strand(n, stuck, Map(8083, 80), dirs[0])

		n.Del(deleted, dirs[1])
		n.Add(moved, Map(9091, 80), dirs[1])
		n.Add(portless, dirs[1])
		n.Add(stuck, Map(9093, 80), dirs[1])
		n.ReloadFirewall()
		n.Command("repair").OK()

		for port := 8080; port <= 8083; port++ {
			n.Client.Expect(TCP(port), Nobody)
		}
		n.Client.Expect(TCP(9091), "moved:80")
		n.Client.Expect(TCP(9093), "stuck:80")
	})
}

func TestATeardownIsFinishedThoughEveryDiskWasFull(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Sh("mkdir " + runDir + "; for dir in /var/lib " + runDir + "; do mount -t tmpfs -o size=64k,mode=755 none $dir; done")
		web := n.Pod("web")
		n.Add(web, port80)
		n.Install(Broken)
		n.Sh("for dir in /var/lib " + runDir + "; do cat /dev/zero >$dir/filler || true; done")

		n.Del(web, bare...)

		n.Client.Expect(TCP(8080), Nobody)
		n.Install(LegacyDefault)
		catchUp(n)
		expectIn(n, web, nowhere)
		expectNoFence(n)
	})
}

func TestRepairFinishesManyTeardownsInOneTransactionAndIsolatesOneThatIsRefused(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		var pods []*Pod
		for i := range 8 {
			pods = append(pods, n.Ghost(fmt.Sprint("pod", i)))
			n.Add(pods[i], Map(8000+i, 80))
		}
		n.Install(Broken)
		for _, pod := range pods {
			n.Del(pod)
		}
		n.Install(LegacyDefault)
		beforeRestore(n, "iptables", `cat >/run/input; exec </run/input; ! grep -q -e 8007 /run/input || { echo refused >&2; exit 1; }`)
		n.Command("repair")
		Equal(n, "pending teardowns", pendingCount(), 1)
		expectIn(n, pods[7], Legacy)

		for i, pod := range pods[:7] {
			n.Install(LegacyDefault)
			beforeRestore(n, "iptables", `cat >/run/input; exec </run/input; ! grep -q ^-D /run/input || { echo refused >&2; exit 1; }`)
			n.Add(pod, Map(8000+i, 80))
			n.Del(pod)
		}
		beforeRestore(n, "iptables", "echo >>/run/restores")
		Equal(n, "teardowns that repair reports", strings.Count(n.Command("repair").OK().Stdout, "finished the teardown"), 8)
		Equal(n, "transactions", n.Sh("wc -l </run/restores"), "1\n")
	})
}

// A file that never answers stands for the cost of reading it.
func TestAPodsCallsReadNoOtherPodsRecord(t *testing.T) {
	Each(t, func(n *Node) {
		other, web := n.Ghost("other"), n.Pod("web")
		n.Add(other, Map(9090, 80))
		n.Sh("mkfifo /run/silent; mount --bind /run/silent " + fileOf(recordsDir, other))

		n.Add(n.Ghost("plain"), Config(`"timeout": "20s"`))
		n.Add(web, port80, Config(`"timeout": "20s"`))
		n.Client.Expect(TCP(8080), "web:80")
		Equal(n, "warnings", n.Del(web, port80).Stderr, "")
	})
}
