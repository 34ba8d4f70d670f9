//go:build e2e

package dist_test

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestPromtoolSeesEachAlertFireWhenItShould(t *testing.T) {
	t.Parallel()
	mustOutside(t, promtool+`test rules "$CHECKOUT"/integration/dist/testdata/alerts_test.yaml`)
}

func TestEachAlertIsTestedAndLinksToItsSection(t *testing.T) {
	t.Parallel()
	type alert struct {
		Alert       string
		Annotations map[string]string
	}
	alerts := decodeYAML[struct{ Groups []struct{ Rules []alert } }](t, checkoutFile(t, "conf/alerts.yaml")).Groups[0].Rules
	for _, a := range alerts {
		if link := a.Annotations["runbook_url"]; link != "docs/troubleshooting.md#"+strings.ToLower(a.Alert) {
			t.Errorf("%s links to %s", a.Alert, link)
		}
		for path, text := range map[string]string{
			"docs/troubleshooting.md":                    "\n### " + a.Alert + "\n",
			"docs/agent.md":                              "[" + a.Alert + "]",
			"integration/dist/testdata/alerts_test.yaml": "- alertname: " + a.Alert + "\n",
		} {
			if !strings.Contains(checkoutFile(t, path), text) {
				t.Errorf("%s lacks %q", path, text)
			}
		}
	}
}

func TestPromtoolAcceptsTheAgentsMetrics(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		_, page := n.StartAgent().AwaitReady().Request("GET", "/metrics")
		n.Contains(page, "portmap_shim_mappings{")
		n.Exec([]string{"sh", "-c", promtool + "check metrics"}, testbed.Env("CHECKOUT", testbed.CheckoutDir), testbed.Stdin(page)).OK()
	})
}
