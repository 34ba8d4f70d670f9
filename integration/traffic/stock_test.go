package traffic

import (
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

var deployed = []string{"--conf-dir", DeployedConfDir}

// deployStock has a runtime whose stock portmap writes to the node's store.
func deployStock(n *Node) Deployment {
	d := n.DeployStock()
	conflist := strings.Replace(StockConflist, `{"type": "firewall"},`, "", 1)
	if n.Store == Nftables {
		conflist = strings.Replace(conflist, `"type": "portmap",`, `"type": "portmap", "backend": "nftables",`, 1)
	}
	n.WriteFile(DeployedConflist, conflist, 0o644)
	return d
}

func cachedID(n *Node) string {
	return strings.TrimSuffix(strings.TrimPrefix(n.Sh("ls /var/lib/cni/results"), Network+"-"), "-eth0\n")
}

func TestPodsThatStockAddedAreListedReportedAndRestored(t *testing.T) {
	Each(t, func(n *Node) {
		d := deployStock(n)
		pod := d.Launch("a", 8080)
		d.Retire(d.Launch("gone", 8081), 8081)
		Equal(n, "list", states(n, deployed...), "8080 live")
		n.Lacks(repair(n, deployed...), "the rules")
		n.Contains(n.Command("repair", "--remove", cachedID(n)).Stderr, "is running")

		n.ReloadFirewall()
		Equal(n, "list after a reload", states(n, deployed...), "8080 missing")
		n.Contains(n.Command("doctor").Stdout, "missing-rules")
		n.Contains(repair(n, deployed...), "restored the rules for 8080/tcp")
		n.Client.Expect(TCP(8080), "a")
		n.Lacks(n.Rules(), "8081")

		d.Retire(pod, 8080)
		n.Lacks(n.Rules(), "8080")
		n.Contains(repair(n, deployed...), "removed the record")
	})
}

func TestCacheFileAloneProvesNothing(t *testing.T) {
	Run(t, func(n *Node) {
		d := deployStock(n)
		pod := d.Launch("a", 8080)
		repair(n) // it closes the loopback that stock has opened
		n.Sh("ip -n a link delete eth0")
		pod.Kill()
		n.ReloadFirewall()
		Equal(n, "with no namespace", repair(n), "Nothing needs repair.\n")
		n.BarePod("a")
		Equal(n, "with another namespace at its path", repair(n), "Nothing needs repair.\n")
		Equal(n, "list", states(n), "")
	})
}

func TestCachedPodIsNotRestoredOnceItsDelHasBegun(t *testing.T) {
	Each(t, func(n *Node) {
		pod := deployStock(n).Launch("a", 8080)
		// The next plugin of the chain fails, so the interface and the cache stay.
		n.Del(pod, web, Env("CNI_CONTAINERID", cachedID(n)), Config(`"prevResult": null`))
		n.ReloadFirewall()
		n.Lacks(repair(n), "the rules")
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestNewerPodKeepsItsPortFromACachedOne(t *testing.T) {
	Each(t, func(n *Node) {
		deployStock(n).Launch("older", 8080)
		n.Add(n.Pod("newer"), web)
		n.ReloadFirewall()
		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "newer:80")
	})
}
