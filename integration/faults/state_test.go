package faults

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// plant puts a frozen sample where the pod named "web" has its file. The samples
// stand for what is on nodes already, so they are never edited.
func plant(n *Node, sample, dir string, web *Pod) {
	n.WriteFile(fileOf(dir, web), n.Sh("cat "+CheckoutDir+"/integration/faults/testdata/"+sample), 0o600)
}

func TestAFormat1RecordOfAnEarlierBootLetsGCRemoveItsRules(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80, Stock)
		plant(n, "record-1.json", recordsDir, web)
		n.Contains(n.Command("list").OK().Stdout, "shop/web-0", "dead")

		n.Call(GC, nil).OK()

		expectIn(n, web, nowhere)
		Equal(n, "the record", exists(fileOf(recordsDir, web)), false)
	})
}

func TestAFormat1RecordOfALivePodBringsItsRulesBack(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web", 80, 81)
		plant(n, "record-1.json", recordsDir, web)
		n.Sh(`sed -i "s/a596f27d-0000-44ff-aaff-880a69ad1af9/$(cat /proc/sys/kernel/random/boot_id)/; s/4026532239/$(stat -c %i /run/netns/web)/" ` + fileOf(recordsDir, web) + `
			for tool in ip{,6}tables-legacy; do $tool -t nat -N MARK-IT; done`)

		n.Command("repair").OK()

		n.Client.Expect(TCP(8081), "web:81")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		n.Client.Expect(UDP(5353), "web:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), Nobody)
	})
}

func TestAFormat1PendingTeardownIsReportedAndFinished(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80, Stock)
		plant(n, "pending-1.json", pendingDir, web)
		n.Contains(n.Command("doctor").Stdout, "binary-broken", BrokenLibrary)

		catchUp(n)

		expectIn(n, web, nowhere)
	})
}

var damage = []string{`: >$f`, `truncate -s 90 $f`, `head -c 300 /dev/zero >$f`, `echo '[]' >$f`, `sed -i 's/"value":{/&"time":7,"since":7,/' $f`}

func TestADamagedOrMissingRecordFailsNothing(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for _, spoil := range append(damage, `rm $f`, `rm -r `+DataDir) {
			for _, verb := range []Verb{Add, Check, GC, Add, Del} {
				n.Call(verb, web, port80).OK()
				Equal(n, fmt.Sprintf("rules after %s and %s", spoil, verb), n.Holds(web, n.Store), verb != Del)
				if verb == Add {
					n.Sh("f=" + fileOf(recordsDir, web) + "; " + spoil)
				}
			}
			Equal(n, "the record after "+spoil, exists(fileOf(recordsDir, web)), false)
		}
	}, Legacy, Nftables)
}

func TestADamagedPendingTeardownIsFinishedByItsName(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		for _, spoil := range damage {
			strand(n, web, port80)
			n.Sh("f=" + fileOf(pendingDir, web) + "; " + spoil)
			catchUp(n)
			expectIn(n, web, nowhere)
		}
	})
}

func TestFilesOfANewerReleaseAreLeftAloneAndReported(t *testing.T) {
	table(t, IptablesNFT, map[string]string{"record": recordsDir, "pending": pendingDir}, func(n *Node, dir string) {
		const newer = `{"format": 2, "value": ["of another shape"]}`
		web := n.Pod("web")
		n.WriteFile(fileOf(dir, web), newer, 0o600)

		n.Add(web, port80)
		n.Call(Status, nil).OK()
		n.Call(GC, nil).OK()
		expectIn(n, web, IptablesNFT)
		reply := n.Del(web)

		n.Contains(reply.Stderr, "version-skew: ", fileOf(dir, web), "format 2", "install the newer release")
		expectIn(n, web, nowhere)
		Equal(n, "the file", n.Sh("cat "+fileOf(dir, web)), newer)
	})
}
