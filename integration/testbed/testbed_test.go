package testbed

import "testing"

// Stock portmap is the known quantity that shows the testbed itself to work.
func TestTrafficReachesAPodThroughStockPortmap(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Client.Expect(TCP(8080), Nobody)

		n.Add(web, Stock, DualStack, Map(8080, 80), Map(8080, 80).UDP())
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(UDP(8080).At(NodeV6), "web:80")
		Equal(n, "source address", n.Client.SeenAs(TCP(8080)), ClientV4)
		Equal(n, "rules in the story's store", n.Holds(web, n.Store), true)

		n.Call(Del, web, Stock, Map(8080, 80), n.InContainer(Broken))
		Equal(n, "rules after a DEL with broken tools", n.Holds(web), true)
		n.ReloadFirewall()
		Equal(n, "rules after a reload", n.Holds(web), false)
	})
}
