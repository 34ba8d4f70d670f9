package forwarding

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// saveAndLoad saves the store with the system's tools, drops every rule, and loads
// the saved text after a sed script has edited it.
func saveAndLoad(n *Node, edit string) {
	n.Helper()
	script := `for family in ip ip6; do ${family}tables-$MODE-save | sed "$EDIT" >/run/saved; ${family}tables-$MODE-restore </run/saved; done`
	if n.Store == Nftables {
		script = `nft list ruleset | sed "$EDIT" >/run/saved; nft flush ruleset; nft -f /run/saved`
	}
	n.Sh(fmt.Sprintf("MODE=%s EDIT='%s'; %s", map[Store]string{Legacy: "legacy", IptablesNFT: "nft"}[n.Store], edit, script))
}

func TestRulesSurviveBeingSavedAndLoaded(t *testing.T) {
	Each(t, func(n *Node) {
		single, ranged, spread, narrow := n.Pod("single"), n.Pod("ranged", 5009), n.Pod("spread"), n.Pod("narrow")
		requests := map[*Pod][]Option{
			single: with(DualStack, Map(8080, 80), Map(8081, 80).On(NodeV4), Map(8082, 80).On(localhost), sctp(90)),
			ranged: with(DualStack, Config(`"masqAll": true`), Map(20000, 5000).UDP().Run(10)),
			spread: and(scattered(30000, 16), DualStack),
			narrow: with(Config(`"name": "narrow"`), conditions("conditionsV4", inSyntaxOf(n, "! -d ", "ip daddr != ")+NodeSecondV4), Map(7070, 80)),
		}
		for pod, request := range requests {
			n.Add(pod, request...)
		}
		before := n.Rules(n.Store)
		saveAndLoad(n, "")
		n.Sh("rm -r " + DataDir)

		Equal(n, "rules", n.Rules(n.Store), before)
		n.Client.Expect(TCP(8080).At(NodeV6), "single:80")
		n.Self.Expect(TCP(8082).At(localhost), "single:80")
		n.Client.Expect(UDP(20009), "ranged:5009")
		spread.Expect(TCP(30030), "spread:80")
		n.Client.Expect(TCP(30029), Nobody)
		n.Client.Expect(TCP(7070), "narrow:80")
		for pod, request := range requests {
			n.Call(Check, pod, request...).OK()
		}
		n.Add(single, requests[single]...)
		Equal(n, "size of the rules after one more ADD", len(n.Rules(n.Store)), len(before))

		n.Del(narrow) // on another network
		Equal(n, "rules of the network that was not named", n.Holds(narrow), true)
		for pod, request := range requests {
			n.Del(pod, request...)
			Equal(n, "rules of "+pod.Name, n.Holds(pod), false)
		}
	})
}

func TestMappingsComeBackAfterAFirewallReload(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web"), with(DualStack, Map(8080, 80))
		n.Add(web, request...)
		before := n.Rules()
		n.ReloadFirewall()
		n.Client.Expect(TCP(8080), Nobody)

		n.Command("repair").OK()
		n.Client.Expect(TCP(8080), "web:80")
		Equal(n, "rules", n.Rules(), before)
	})
}
