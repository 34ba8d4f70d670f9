//go:build matrix

package kernel

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestTheFirstAddLoadsWhatItNeeds(t *testing.T) {
	eachFresh(t, func(n *Node) {
		web := n.Pod("web")
		Equal(n, "modules before the first ADD", len(loaded(n)), 0)
		Equal(n, "warnings", n.Add(web, DualStack, port80, port80.UDP()).Stderr, "")

		for _, address := range []string{NodeV4, NodeV6} {
			n.Client.Expect(TCP(8080).At(address), "web:80")
			n.Client.Expect(UDP(8080).At(address), "web:80")
			web.Expect(TCP(8080).At(address), "web:80")
		}
		n.Self.Expect(TCP(8080).At("127.0.0.1"), "web:80")
		Equal(n, "rules in the node's store", n.Holds(web, n.Store), true)
	})
}

// A module that is merely not loaded yet must not keep a node NotReady after a boot.
func TestCallsBeforeTheFirstAddFindNothingWrong(t *testing.T) {
	eachFresh(t, func(n *Node) {
		keys := network(n, pinned[n.Store])
		Equal(n, "DEL's warnings", n.Del(n.Ghost("gone"), keys, port80).Stderr, "")
		Equal(n, "STATUS's warnings", n.Call(Status, nil, keys).OK().Stderr, "")
		unloadNetfilter(n)
		Equal(n, "doctor's errors", doctor(n, "error"), "")
	})
}
