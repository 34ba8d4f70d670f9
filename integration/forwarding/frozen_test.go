package forwarding

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// frozenAttachment is one ADD whose rules are in the samples.
type frozenAttachment struct {
	pod     *Pod
	request []Option
	port    Target
}

func frozenAttachments(n *Node) []frozenAttachment {
	web, leg, spread, long := n.Pod("web"), n.Pod("leg"), n.Pod("spread"), n.Pod("long")
	leg.ID, long.ID = web.ID, strings.Repeat("c", 300)
	narrow := conditions("conditionsV4", inSyntaxOf(n, "! -d ", "ip daddr != ")+NodeSecondV4)
	return []frozenAttachment{
		{web, with(DualStack, Map(8080, 80), Map(8081, 80).On(NodeV4), Map(8082, 80).On(localhost), Map(53, 80).UDP().Run(3), sctp(90)), TCP(8080).At(NodeV6)},
		{leg, with(Env("CNI_IFNAME", "eth1"), addresses("eth1", leg.IPv4+"/16"), Config(`"masqAll": true`), Map(9090, 80)), TCP(9090)},
		{spread, and(scattered(30000, 3), Config(`"name": "narrow", "markMasqBit": 5`), narrow), TCP(30004)},
		{long, with(Config(fmt.Sprintf(`"name": %q, "snat": false`, strings.Repeat("n", 300))), Map(7070, 80)), TCP(7070)},
	}
}

// Pods outlive an upgrade. The samples are rules as a release wrote them, and are never renewed: a new format gets
// samples of its own. The second masquerades by conntrack.
func TestRulesOfEachFormatAreStillCheckedAndRemoved(t *testing.T) {
	for _, format := range []string{"format-1", "format-2"} {
		t.Run(format, func(t *testing.T) { checkAndRemove(t, format) })
	}
}

func checkAndRemove(t *testing.T, format string) {
	Each(t, func(n *Node) {
		attachments := frozenAttachments(n)
		mode := strings.TrimPrefix(string(n.Store), "iptables")
		n.Sh("cd " + CheckoutDir + "/integration/forwarding/testdata/frozen\n" + inSyntaxOf(n,
			fmt.Sprintf("iptables%s-restore <%s.iptables; ip6tables%[1]s-restore <%[2]s.ip6tables", mode, format),
			"nft -f "+format+".nftables"))

		for _, a := range attachments {
			n.Client.Expect(a.port, a.pod.Name+":80")
			n.Call(Check, a.pod, a.request...).OK()
			n.Del(a.pod, and(a.request, Config(`"prevResult": null, "runtimeConfig": null`))...)
			n.Client.Expect(a.port, Nobody)
		}
		for _, a := range attachments {
			expectGone(n, a.pod)
		}
	})
}

func TestSharedMarkRulesOfTheFirstReleaseAreStillCheckedAndRemoved(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web", 80, 81)
		n.Sh(string(n.Store) + "-restore <" + CheckoutDir + "/integration/forwarding/testdata/frozen/format-1-shared-marks.iptables")
		n.Client.Expect(TCP(8081), "web:81")
		n.Call(Check, web, Map(8080, 80).Run(2)).OK()
		n.Del(web)
		expectGone(n, web)
	}, Legacy, IptablesNFT)
}
