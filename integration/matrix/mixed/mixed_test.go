//go:build matrix

package mixed

import (
	"os"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// eachContainer runs a story for each image, in both modes. An image's plain
// iptables is in nft mode, whatever the host's is.
func eachContainer(t *testing.T, story func(n *Node, container Option, version string)) {
	images, err := os.ReadDir(Checkout() + "/images")
	if err != nil {
		t.Fatalf("run these stories with `make matrix`: %v", err)
	}
	for _, image := range images {
		t.Run(image.Name(), func(t *testing.T) {
			Each(t, func(n *Node) {
				n.KubeletUses(n.Store)
				story(n, n.InContainer(Empty, "mount --bind "+CheckoutDir+"/images/"+image.Name()+" /usr"), image.Name())
			}, Legacy, IptablesNFT)
		})
	}
}

func TestTheContainersIptablesTakesOverFromTheHostsAndBack(t *testing.T) {
	eachContainer(t, func(n *Node, container Option, _ string) {
		// 1.8.7 cannot read the mark match of later releases, and drops every packet if it writes this back.
		const kubelets = "-A INPUT -m mark --mark 0x8000/0x8000 -j DROP"
		n.Sh(string(n.Store) + " " + kubelets)
		first, second := n.Pod("first"), n.Pod("second")
		request := func(port int) []Option { return []Option{container, DualStack, Map(port, 80)} }
		expectForwarding := func(pod *Pod, port int) {
			n.Helper()
			n.Call(Check, pod, request(port)...).OK()
			n.Client.Expect(TCP(port), pod.Name+":80")
			n.Client.Expect(TCP(port).At(NodeV6), pod.Name+":80")
			pod.Expect(TCP(port), pod.Name+":80")
		}

		n.Add(first, request(8080)...)
		n.Install(Broken)
		n.Add(first, request(8081)...)
		n.Add(second, request(8082)...)
		expectForwarding(first, 8081)
		n.Client.Expect(TCP(8080), Nobody)
		n.Del(first, container)

		n.Install(NFTDefault)
		n.Add(second, request(8083)...)
		expectForwarding(second, 8083)
		n.Client.Expect(TCP(8082), Nobody)
		n.Del(second, container)

		listing := n.ListNAT(Stores...)
		Equal(n, "what is left of the pods", len(listing.Traces), 0)
		Equal(n, "shared jumps that are there twice", len(listing.Doubled), 0)
		n.Contains(n.Rules(n.Store), kubelets)
	})
}

func TestStockInTheContainerAndTheShimRemoveEachOthersRules(t *testing.T) {
	eachContainer(t, func(n *Node, container Option, _ string) {
		n.Sh("mkdir /opt/mode; for name in ip{,6}tables; do ln -s /usr/sbin/${name}" + string(n.Store)[len("iptables"):] + " /opt/mode/$name; done")
		stock := []Option{container, Stock, Env("PATH", "/opt/mode:/usr/sbin:/usr/bin"), DualStack}
		ours, stocks := n.Pod("ours"), n.Pod("stocks")
		n.Add(stocks, append(stock, Map(8081, 80))...)
		n.Add(ours, container, DualStack, Map(8080, 80))
		n.Client.Expect(TCP(8081), "stocks:80")
		ours.Expect(TCP(8080), "ours:80")

		n.Del(ours, append(stock, Map(8080, 80))...)
		n.Del(stocks, container, DualStack)
		n.Lacks(n.Rules(), "CNI-DN-")
	})
}

func TestDoctorListsTheContainersRelease(t *testing.T) {
	eachContainer(t, func(n *Node, container Option, version string) {
		n.Contains(n.Exec([]string{Shim, "doctor", "--json"}, container).Stdout, "v"+version)
	})
}
