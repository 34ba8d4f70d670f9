package wrapper

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// A replay removes rules by address, so it must end before the address's next owner gets any.
func TestAddWaitsForAReplayThatBeganWhileItsAddressWasFree(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		call := script(n, `[ -e /run/fixed ] || exit 3
			[ $CNI_COMMAND = ADD ] || { touch /run/replaying; until [ -e /run/go ]; do sleep 0.02; done; }
			echo $CNI_COMMAND >>/run/calls; echo {}`)
		call = append(call, testbed.Config(`"teardownTimeout": "2m"`))
		old := n.Pod("old")
		n.Del(old, call...)
		old.Kill()
		next := n.Successor("next", old)
		n.Sh("touch /run/fixed /run/calls")
		replay := n.Start(testbed.Del, old, call...)
		n.Sh("until [ -e /run/replaying ]; do sleep 0.02; done")

		n.Call(testbed.Add, next, append(call, testbed.Config(`"timeout": "1s"`))...).Refused(11, "lock-timeout", old.ID)
		testbed.Equal(n, "calls beside the replay", n.Sh("cat /run/calls"), "")

		n.Sh("touch /run/go")
		replay.Wait().OK()
		n.Add(next, call...)
	})
}
