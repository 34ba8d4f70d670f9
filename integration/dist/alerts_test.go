//go:build e2e

package dist_test

import (
	"fmt"
	"regexp"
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

func TestPromtoolParsesEachDashboardQueryAndItsMetricsExist(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := n.StartAgent().AwaitReady()
		a.Await("a finding", func() bool { return a.Metric("findings") > 0 })
		_, page := a.Request("GET", "/metrics")

		text := n.Sh("cat " + testbed.CheckoutDir + "/conf/chart/dashboard.json")
		type panel struct{ Targets []struct{ Expr string } }
		rules := "groups:\n- name: dashboard\n  rules:\n"
		for _, panel := range testbed.Decode[struct{ Panels []panel }](n, text).Panels {
			for _, target := range panel.Targets {
				n.Contains(target.Expr, "portmap_shim_")
				rules += fmt.Sprintf("  - {record: panel, expr: %q}\n", strings.ReplaceAll(target.Expr, "$__rate_interval", "5m"))
			}
		}
		n.WriteFile("/run/rules.yaml", rules, 0o644)
		check := []string{"sh", "-c", promtool + "check rules --lint=none /run/rules.yaml"}
		n.Contains(n.Exec(check, testbed.Env("CHECKOUT", testbed.CheckoutDir)).OK().Stdout, "SUCCESS: 12 rules")

		for _, name := range regexp.MustCompile(`portmap_shim_\w+`).FindAllString(text, -1) {
			if !regexp.MustCompile(`(?m)^` + name + `[{ ]`).MatchString(page) {
				n.Errorf("the agent has no metric %s", name)
			}
		}
	})
}
