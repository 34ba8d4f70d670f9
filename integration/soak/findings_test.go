package soak

import (
	"fmt"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// Each story here is the shortest way to one fault that a random run may take long to meet.

func TestRepairPutsNoRestoredPodAheadOfANewerOne(t *testing.T) {
	Each(t, func(n *Node) {
		oldest, older, newest := n.Pod("oldest"), n.Pod("older"), n.Pod("newest")
		n.Add(oldest, Map(8080, 80).UDP(), Map(8081, 80), Map(8082, 80))
		n.Add(older, Map(8080, 80).UDP(), Map(8081, 80))
		n.ReloadFirewall()
		n.Add(newest, Map(8080, 80).UDP())

		n.Command("repair").OK()
		n.Client.Expect(UDP(8080), "newest:80")
		n.Client.Expect(TCP(8081), "older:80")
		n.Client.Expect(TCP(8082), "oldest:80")
		n.Contains(n.Command("repair").OK().Stdout, "Nothing needs repair")
	})
}

func TestRepairKeepsTheOrderOfThePodsThatItSendsBack(t *testing.T) {
	Each(t, func(n *Node) {
		oldest, older, newest := n.Pod("oldest"), n.Pod("older"), n.Pod("newest")
		n.Add(oldest, Map(8081, 80))
		n.Add(older, Map(8080, 80).UDP(), Map(8081, 80))
		n.Add(newest, Map(8080, 80).UDP())
		n.Del(newest, Stock, Map(8080, 80)) // takes the rules and leaves the record
		n.Client.Expect(UDP(8080).From(5000), "older:80")

		n.Command("repair").OK()
		n.Client.Expect(UDP(8080).From(5000), "newest:80")
		n.Client.Expect(TCP(8081), "older:80")
	})
}

func TestRepairOfSharedRulesKeepsAPodAheadOfALeftover(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Pod("leftover"), Stock, Map(8080, 80))
		n.Add(n.Pod("web"), Map(8080, 80))
		n.Sh("iptables-nft -t nat -F PREROUTING")

		n.Command("repair").OK()
		n.Client.Expect(TCP(8080), "web:80")
	})
}

func record(pod *Pod) string {
	return fmt.Sprintf("%s/records/%s,%s,eth0.json", DataDir, Network, pod.ID)
}

func TestClockThatWasSetBackDoesNotMakeAnOlderPodTheNewest(t *testing.T) {
	Run(t, func(n *Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		n.Add(older, Map(8080, 80))
		n.Add(newer, Map(8080, 80))
		// The machine's clock is not a test's to set, so the record gets what it would have said.
		n.Sh(`sed -Ei 's/"time":"[0-9]{4}/"time":"2999/' ` + record(older) + `; grep -q 2999- ` + record(older))

		n.Command("repair").OK()
		n.Client.Expect(TCP(8080), "newer:80")
	})
}

func TestPodKeepsItsPortsWhenIptablesBreaksBetweenItsFamilies(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		n.Add(n.Pod("first"), DualStack, Map(7000, 80))
		// IPv4 is written, IPv6 fails, and so does the first try to take IPv4 back.
		n.Sh("cd /usr/sbin; rm ip*-restore; echo 0 >/run/calls")
		for _, command := range []string{"iptables", "ip6tables"} {
			n.WriteFile("/usr/sbin/"+command+"-restore", fmt.Sprintf(`#!/bin/sh
				case $* in *--noflush*) echo $(($(cat /run/calls) + 1)) >/run/calls
					case $(cat /run/calls) in 2|3) echo "error while loading shared libraries" >&2; exit 127; esac
				esac
				exec %s/%s-legacy-restore "$@"`, ToolDir, command), 0o755)
		}

		n.Add(web, DualStack, Map(8080, 80))
		Equal(n, "rules in nftables", n.Holds(web, Nftables), true)
		n.Command("repair").OK()
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
	})
}

func TestRepairSparesTheOnlyRulesOfAFamilyInAnotherStore(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, DualStack, Map(8080, 80))
		// A repair that was killed while it moved the pod leaves one family in each store.
		n.Sh("cp " + record(web) + " /run/record; ip6tables-nft-save >/run/rules")
		n.Add(web, Map(8080, 80), Config(`"backend": "nftables"`))
		n.Sh("cp /run/record " + record(web) + "; ip6tables-nft-restore </run/rules")

		n.Command("repair").OK()
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
	})
}

func TestRulesStayInTheirModeWhenThePlainNameChangesModeMidCall(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, release := n.Pod("web"), n.HoldLock()
		adding := n.Start(Add, web, DualStack, Map(8080, 80))
		for deadline := time.Now().Add(time.Minute); !n.Running("iptables-restore -w"); time.Sleep(5 * time.Millisecond) {
			if time.Now().After(deadline) {
				n.Fatal("ADD did not come to the lock")
			}
		}
		n.Sh("cd /usr/sbin; for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi $name; done")
		release()

		adding.Wait().OK()
		Equal(n, "rules in the other mode", n.Holds(web, IptablesNFT), false)
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
	})
}

func TestRepairRemovesEarlierRulesOfAFamilyThatNowHasNoPort(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, DualStack, Map(8080, 80))
		n.Install(Empty)
		n.Add(pod, DualStack, Map(8081, 80).On(NodeV4))
		n.Install(LegacyDefault)
		n.Command("repair").OK()
		Equal(n, "legacy holds the pod", n.Holds(pod, Legacy), false)
		n.Client.Expect(TCP(8081), "a:80")
	})
}
