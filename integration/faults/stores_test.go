package faults

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestAStoreThatCannotBeReadIsNotTakenForEmpty(t *testing.T) {
	Each(t, func(n *Node) {
		denials := []Denial{NoNftables.Failing(unix.EPROTONOSUPPORT), NoNftables.Failing(unix.EAFNOSUPPORT), NoNftables.Failing(unix.EINVAL), NoNftables.Failing(unix.ENOENT)}
		if n.Store == Legacy {
			denials = []Denial{NoIPv6, NoMemoryForLegacy, NoMemoryForLegacy.Failing(unix.ENOPROTOOPT), NoMemoryForLegacy.Failing(unix.ENOENT)}
		}
		for i, denial := range denials {
			web := n.Pod(fmt.Sprint("web", i))
			n.Add(web, port80, DualStack)
			n.Denying(denial, func() { n.Del(web, port80, DualStack) })
			Equal(n, fmt.Sprintf("teardowns pending under %v", denial), pendingCount(), 1)

			catchUp(n)
			expectIn(n, web, nowhere)
			n.Client.Expect(TCP(8080).At(NodeV6), Nobody)
		}
	})
}

func TestTheOldestNftReleasesReplaceAndRestoreRules(t *testing.T) {
	releases := map[string]Release{}
	for _, release := range Releases {
		if release.Store == IptablesNFT {
			releases[release.String()] = release
		}
	}
	table(t, IptablesNFT, releases, func(n *Node, release Release) {
		n.Install(Empty)
		n.InstallRelease("/usr/sbin", release)
		web, other := n.Pod("web"), n.Pod("other")
		n.Add(other, onlyIptables, Map(7070, 80))
		n.Add(web, onlyIptables, port80)
		n.Add(web, onlyIptables, Map(8081, 80), Config(`"conditionsV4": ["!", "-d", "`+NodeSecondV4+`"]`))
		n.Add(web, onlyIptables, Map(8082, 80))
		n.Client.Expect(TCP(8080), Nobody)
		n.Client.Expect(TCP(8081), Nobody)
		n.Client.Expect(TCP(8082), "web:80")

		n.ReloadFirewall()
		n.Command("repair").OK()
		expectIn(n, web, IptablesNFT)
		n.Client.Expect(TCP(8082), "web:80")
		n.Client.Expect(TCP(7070), "other:80")
	})
}

func TestJumpsThatNoTextSelectsAreRemoved(t *testing.T) {
	Each(t, func(n *Node) {
		before, web, after := n.Pod("before"), n.Pod("web"), n.Pod("after")
		n.Add(before, Map(7070, 80))
		for _, conditions := range []string{`"-m", "recent", "--set", "--name", "seen"`, `"-m", "comment", "--comment", "a\tb"`} {
			stocks := []Option{Plugin(StockPortmap), port80, Map(8080, 80).UDP(), Config(`"conditionsV4": [` + conditions + `]`)}
			n.Add(web, stocks...)
			n.Add(after, Map(9090, 80))
			n.Add(web, Map(8081, 80))
			n.Client.Expect(TCP(8080), Nobody)
			n.Client.Expect(TCP(8081), "web:80")
			n.Del(web)

			n.Add(web, stocks...)
			n.Del(web)
			expectIn(n, web, nowhere)
		}
		n.Client.Expect(TCP(7070), "before:80")
		n.Client.Expect(TCP(9090), "after:80")
	}, Legacy, IptablesNFT)
}

func TestATableThatOnlyIptablesCanReadIsListedThroughIt(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		// The plugin's own reads fail, and those of the programs that it starts do not.
		blind := Via("strace", "-f", "-b", "execve", "-o", "/dev/null", "-e", "trace=getsockopt", "-e", "inject=getsockopt:error=ENOMEM")
		legacy := Config(`"iptablesMode": "legacy"`)
		web := n.Pod("web")
		n.Add(web, port80)
		n.Add(web, blind, legacy, Map(8081, 80))
		n.Client.Expect(TCP(8080), Nobody)
		n.Client.Expect(TCP(8081), "web:80")
		n.Call(Check, web, blind, legacy, Map(8081, 80)).OK()
	})
}
