package faults

import (
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestNoChildOrGrandchildOutlivesAKilledPlugin(t *testing.T) {
	table(t, Legacy, map[string]Sbin{"here": "", "on the host": Empty}, func(n *Node, container Sbin) {
		beforeRestore(n, "iptables", "read -r table; "+HungCommand)
		options := []Option{port80}
		if container != "" {
			options = append(options, n.InContainer(container))
		}
		add := n.Start(Add, n.Ghost("web"), options...)
		eventually(n, "the script hangs", func() bool { return n.Running(HungCommand) })

		add.Kill()

		eventually(n, "the script and its child end", func() bool { return !n.Running(HungCommand) && !n.Running("--noflush") })
	})
}

func TestAKilledAddsIptablesWritesNothingAfterTheDel(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		beforeRestore(n, "iptables", ":")
		web, release := n.Ghost("web"), n.HoldLock()
		add := n.Start(Add, web, port80)
		eventually(n, "the real restore waits", func() bool { return n.Running(ToolDir + "/iptables-legacy-restore -w") })

		add.Kill()
		n.Del(web)
		release()

		eventually(n, "the restore ends", func() bool { return !n.Running("--noflush") })
		expectIn(n, web, nowhere)
	})
}

func TestAnAddKilledBetweenFamiliesCanBeRepeatedOrDeleted(t *testing.T) {
	table(t, Legacy, map[string]Verb{"ADD": Add, "DEL": Del}, func(n *Node, next Verb) {
		beforeRestore(n, "ip6tables", HungCommand)
		web := n.Ghost("web")
		add := n.Start(Add, web, port80, DualStack)
		eventually(n, "IPv6 hangs", func() bool { return n.Running(HungCommand) })
		add.Kill()
		n.Install(LegacyDefault)
		n.Call(Check, web, port80, DualStack).Refused(internal, "its IPv6 rules")

		n.Call(next, web, port80, DualStack).OK()

		Equal(n, "DNAT rules", strings.Count(n.Rules(), "--to-destination"), map[Verb]int{Add: 2, Del: 0}[next])
	})
}

func TestAKilledDelIsFinishedLater(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		release := n.HoldLock()
		del := n.Start(Del, web, port80)
		eventually(n, "the DEL waits", func() bool { return n.Running("--noflush") })

		del.Kill()
		release()

		expectIn(n, web, Legacy)
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestAKilledBareDelIsFinishedByTheNextOwnerOfItsAddress(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, heir := n.Ghost("web"), n.Ghost("heir")
		heir.IPv4 = web.IPv4
		n.Add(web, port80)
		release := n.HoldLock()
		del := n.Start(Del, web, bare...)
		eventually(n, "the DEL waits", func() bool { return n.Running("--noflush") })
		del.Kill()
		release()

		n.Add(heir)

		Equal(n, "the teardown that the heir's ADD took up", logged(n, "pending").Container, web.ID)
	})
}
