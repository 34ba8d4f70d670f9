package faults

import (
	"fmt"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// behindScript leaves the node with iptables-legacy alone, behind one script that runs a fragment first.
func behindScript(n *Node, fragment string) {
	n.Install(LegacyOnly)
	n.WriteFile("/usr/sbin/xtables-legacy-multi", fmt.Sprintf("#!/bin/bash\n%s\nexec -a \"${0##*/}\" %s/xtables-legacy-multi \"$@\"\n", fragment, ToolDir), 0o755)
}

func TestAMultiCallBinaryMayBeAScript(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		behindScript(n, "")
		web := n.Pod("web")
		Equal(n, "warnings", n.Add(web, port80, DualStack).Stderr, "")
		expectIn(n, web, Legacy)
		n.Client.Expect(TCP(8080), "web:80")
		n.Del(web)
		expectIn(n, web, nowhere)
	})
}

func TestASlowBinaryIsWaitedFor(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		behindScript(n, `[ "$1" != --version ] || sleep 4`)
		web := n.Ghost("web")
		Equal(n, "warnings", n.Add(web, port80).Stderr, "")
		expectIn(n, web, Legacy)
	})
}

func TestASlowBinaryIsNotGivenUpBecauseAPendingTeardownWas(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		strand(n, n.Ghost("old"), Map(8081, 80))
		behindScript(n, `[ "$1" != --version ] || sleep 1`)
		web := n.Ghost("web")
		n.Add(web, port80)
		expectIn(n, web, Legacy)
	})
}

func TestDelTriesTheNextBinaryAfterAHungOne(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, runtime := n.Ghost("web"), n.InContainer(LegacyOnly)
		n.Add(web, port80, DualStack)
		n.Install(Hung)
		n.Del(web, runtime)
		expectIn(n, web, nowhere)
	})
}

var shortages = map[string]string{
	"descriptors": failWith(127, "iptables: error while loading shared libraries: libxtables.so.12: cannot open shared object file: Error 24"),
	"processes":   failWith(254, "iptables: fork: retry: Resource temporarily unavailable"),
	"memory":      failWith(1, "iptables: Memory allocation problem."),
	"killed":      "kill -KILL $$",
}

func TestAShortageIsWaitedOutAndNeverChangesTheStore(t *testing.T) {
	table(t, Legacy, shortages, func(n *Node, shortage string) {
		web := n.Ghost("web")
		for _, when := range []string{`"$1" = --version`, `"$1" != --version`} {
			behindScript(n, fmt.Sprintf(`if [ %s ]; then %s; fi`, when, shortage))
			n.Call(Add, web, port80, brief).Refused(tryAgain, "resource-exhausted: ")
			expectIn(n, web, nowhere)

			n.Sh("rm -f /run/tries")
			behindScript(n, fmt.Sprintf(`if [ %s ] && echo >>/run/tries && [ $(wc -l </run/tries) -lt 3 ]; then %s; fi`, when, shortage))
			n.Add(web, port80)
			expectIn(n, web, Legacy)
			n.Del(web)
		}
	})
}

func TestNoLimitOnDescriptorsChangesTheStore(t *testing.T) {
	Each(t, func(n *Node) {
		n.KubeletUses(n.Store)
		web, outcomes := n.Ghost("web"), map[int]bool{}
		for limit := 10; !outcomes[0] && limit < 64; limit += 2 {
			reply := n.Call(Add, web, port80, Config(`"timeout": "1s"`), Via("prlimit", fmt.Sprint("--nofile=", limit)))
			if outcomes[reply.Exit] = true; reply.Exit != 0 && reply.Took < time.Second {
				n.Errorf("gave up early: %s", reply)
			}
			Equal(n, "rules in nftables", n.Holds(web, Nftables), false)
			if limit == 12 {
				reply.Refused(tryAgain, "resource-exhausted: ", "too many open files")
			}
		}
		expectIn(n, web, n.Store)
	}, Legacy, IptablesNFT)
}

func TestAChildsStreamsArePipes(t *testing.T) {
	Run(t, func(n *Node) {
		beforeRestore(n, "iptables", "[ -p /dev/stdin -a -p /dev/stdout -a -p /dev/stderr ] || exit 1")
		n.Add(n.Ghost("web"), port80, onlyIptables)
	})
}
