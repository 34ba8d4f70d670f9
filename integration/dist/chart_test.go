//go:build e2e

package dist_test

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// Where `make distcheck` unpacks the tools.
const (
	helm     = `"$CHECKOUT"/.tools/conf/helm/bin/helm `
	promtool = `"$CHECKOUT"/.tools/conf/prometheus/usr/bin/promtool `
	skopeo   = `LD_LIBRARY_PATH=$(echo "$CHECKOUT"/.tools/conf/skopeo/usr/lib/*-linux-*) "$CHECKOUT"/.tools/conf/skopeo/usr/bin/skopeo --insecure-policy `

	template = helm + `template portmap-shim "$CHECKOUT"/conf/chart --namespace kube-system `
)

func decodeYAML[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

func checkoutFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(testbed.Checkout() + "/" + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// objectsIn returns the objects of a manifest by kind.
func objectsIn[T any](t *testing.T, manifest string) map[string]T {
	t.Helper()
	objects := map[string]T{}
	for document := range strings.SplitSeq(manifest, "---\n") {
		if kind := decodeYAML[struct{ Kind string }](t, document).Kind; kind != "" {
			objects[kind] = decodeYAML[T](t, document)
		}
	}
	return objects
}

func TestChartGivesThePlainManifestByDefault(t *testing.T) {
	t.Parallel()
	mustOutside(t, helm+`lint --strict "$CHECKOUT"/conf/chart`)
	helmsLabels := regexp.MustCompile(`(?m)^ +(app.kubernetes.io/(instance|managed-by)|helm.sh/chart): .*\n`)
	rendered := helmsLabels.ReplaceAllString(mustOutside(t, template+"--skip-tests"), "")
	difference := cmp.Diff(objectsIn[any](t, checkoutFile(t, "conf/daemonset.yaml")), objectsIn[any](t, rendered))
	if difference != "" {
		t.Errorf("conf/daemonset.yaml (-) and the chart (+) differ:\n%s", difference)
	}
}

// object is what the tests need of any kind.
type object struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec struct {
		Selector struct {
			MatchLabels map[string]string `yaml:"matchLabels"`
		}
		Template struct {
			Metadata struct{ Labels map[string]string }
			Spec     struct{ Containers []container }
		}
	}
}

type container struct {
	Args            []string
	SecurityContext map[string]any `yaml:"securityContext"`
}

func agentWith(t *testing.T, values string) container {
	t.Helper()
	return objectsIn[object](t, mustOutside(t, template+"--set '"+values+"'"))["DaemonSet"].Spec.Template.Spec.Containers[0]
}

func TestChartValuesBecomeTheAgentsFlags(t *testing.T) {
	t.Parallel()
	const (
		usual = "--install --wrap=bridge,firewall,ptp"
		k3s   = "/var/lib/rancher/k3s/"
	)
	isFixed := regexp.MustCompile(`^--(host-root|node-name|daemonset)=|^--listen=.`).MatchString
	for values, want := range map[string]string{
		"preset=flannel": usual,
		"preset=k3s":     usual + " --bin-dir=" + k3s + "data/cni --conf-dir=" + k3s + "agent/etc/cni/net.d",
		"preset=k3s,binDir=/srv/a: b/bin,confDir=/srv/conf": usual + " --bin-dir=/srv/a: b/bin --conf-dir=/srv/conf",
		"rollback=true,asPortmap=false,wrap={bridge}":       "--uninstall --as-portmap=false --wrap=bridge",
		"keepOnDelete=true,port=0,extraArgs={--json}":       usual + " --keep-on-delete --listen= --json",
	} {
		if got := strings.Join(slices.DeleteFunc(agentWith(t, values).Args, isFixed), " "); got != want {
			t.Errorf("%s:\n got %s\nwant %s", values, got, want)
		}
	}
}

func TestChartsSecurityContextIsReplacedKeyByKey(t *testing.T) {
	t.Parallel()
	got := agentWith(t, "rootOwnsFolders=true,criDockerd=false,securityContext.readOnlyRootFilesystem=false,"+
		"securityContext.seLinuxOptions=null,securityContext.seccompProfile.type=Localhost").SecurityContext
	want := decodeYAML[map[string]any](t, `{allowPrivilegeEscalation: false, readOnlyRootFilesystem: false,
		seccompProfile: {type: Localhost}, capabilities: {drop: [ALL], add: [SYS_CHROOT, NET_ADMIN, NET_RAW]}}`)
	if difference := cmp.Diff(want, got); difference != "" {
		t.Errorf("(-want +got):\n%s", difference)
	}
}

func TestChartFollowsHelmsConventions(t *testing.T) {
	t.Parallel()
	digest := "sha256:" + strings.Repeat("0", 64)
	for values, want := range map[string]struct{ has, lacks string }{
		"image.digest=" + digest: {`"localhost/portmap-shim@` + digest, ":latest"},
		"nameOverride=ports":     {"--daemonset=$(POD_NAMESPACE)/portmap-shim-ports", "app.kubernetes.io/name: portmap-shim\n"},
		"fullnameOverride=ports": {`resourceNames: ["ports"]`, "  name: portmap-shim\n"},
		"minReadySeconds=7":      {"minReadySeconds: 7", "livenessProbe"},
		"rbac.create=false":      {"kind: ServiceAccount", "Role"},
		"port=0":                 {"--listen=\n", "Probe"},
		"extraArgs={--listen=}":  {`"--listen="`, "Probe"},
		"enabled=false,dashboard.enabled=true,podMonitor.enabled=true,prometheusRule.enabled=true": {"", "kind:"},
		"serviceAccount.create=false,serviceAccount.name=mine":                                     {`serviceAccountName: "mine"`, "kind: ServiceAccount"},
	} {
		rendered := mustOutside(t, template+"--set '"+values+"'")
		if !strings.Contains(rendered, want.has) || strings.Contains(rendered, want.lacks) {
			t.Errorf("with %s, want %+v in:\n%s", values, want, rendered)
		}
	}
}

func TestChartLabelsEveryObjectAndSelectsOnlyItsOwnAgents(t *testing.T) {
	t.Parallel()
	objects := objectsIn[object](t, mustOutside(t, helm+`template pool-a "$CHECKOUT"/conf/chart `+
		`--set dashboard.enabled=true,podMonitor.enabled=true,prometheusRule.enabled=true,commonLabels.team=net `+
		`--set 'commonLabels.app\.kubernetes\.io/name=theirs,podLabels.app\.kubernetes\.io/instance=theirs'`))
	for kind, o := range objects {
		if o.Metadata.Labels["team"] != "net" || !strings.Contains(o.Metadata.Name, "pool-a-portmap-shim") {
			t.Errorf("the %s has %+v", kind, o.Metadata)
		}
	}
	selector := map[string]string{"app.kubernetes.io/name": "portmap-shim", "app.kubernetes.io/instance": "pool-a"}
	for _, kind := range []string{"DaemonSet", "PodMonitor"} {
		if got := objects[kind].Spec.Selector.MatchLabels; !maps.Equal(got, selector) {
			t.Errorf("the %s selects %v", kind, got)
		}
	}
	isSelected := func(set map[string]string) bool { return labels.SelectorFromSet(selector).Matches(labels.Set(set)) }
	if !isSelected(objects["DaemonSet"].Spec.Template.Metadata.Labels) || isSelected(objects["Pod"].Metadata.Labels) {
		t.Errorf("want the agents selected, and the pod of helm test not: %+v", objects)
	}
}

func TestChartWorksAsASubchart(t *testing.T) {
	t.Parallel()
	rendered := mustOutside(t, "cd "+t.TempDir()+`; mkdir charts; cp -R "$CHECKOUT"/conf/chart charts/portmap-shim
		echo '{apiVersion: v2, name: platform, version: 1.0.0,
			dependencies: [{name: portmap-shim, version: 0.0.0, condition: portmap-shim.enabled}]}' >Chart.yaml
		`+helm+"template platform . --set portmap-shim.enabled=true,global.region=north")
	if name := objectsIn[object](t, rendered)["DaemonSet"].Metadata.Name; name != "platform-portmap-shim" {
		t.Errorf("the DaemonSet is named %q", name)
	}
}

func TestChartSchemaRefusesBadValuesByName(t *testing.T) {
	t.Parallel()
	for _, value := range []string{"preset=weave", "rolback=true", "rollback=yes", "binDir=opt/cni", "confDir=/cni", "binDir=/opt/..", "port=70000", "wrap=bridge", "minReadySeconds=-1"} {
		key, _, _ := strings.Cut(value, "=")
		if said, err := outside(template + "--set " + value + " 2>&1"); err == nil || !strings.Contains(said, "schema") || !strings.Contains(said, key) {
			t.Errorf("%s gave %v: %s", value, err, said)
		}
	}
}

func TestChartsMonitoringObjects(t *testing.T) {
	t.Parallel()
	const flags = "--set podMonitor.enabled=true,prometheusRule.enabled=true,prometheusRule.labels.release=mine --show-only templates/"
	type object struct {
		Metadata struct{ Labels map[string]string }
		Spec     map[string]any
	}
	rule := decodeYAML[object](t, mustOutside(t, template+flags+"prometheusrule.yaml --set prometheusRule.runbookURL=https://wiki.example/ports"))
	want := decodeYAML[map[string]any](t, strings.ReplaceAll(checkoutFile(t, "conf/alerts.yaml"), "docs/troubleshooting.md", "https://wiki.example/ports"))
	if difference := cmp.Diff(want, rule.Spec); difference != "" || rule.Metadata.Labels["release"] != "mine" {
		t.Errorf("the PrometheusRule has labels %v, and differs from conf/alerts.yaml by:\n%s", rule.Metadata.Labels, difference)
	}
	dashboard := decodeYAML[struct{ Data map[string]string }](t, mustOutside(t, template+flags+"dashboard.yaml --set dashboard.enabled=true"))
	if got := dashboard.Data["portmap-shim.json"]; strings.TrimSpace(got) != strings.TrimSpace(checkoutFile(t, "conf/chart/dashboard.json")) {
		t.Errorf("the ConfigMap has:\n%s", got)
	}
}
