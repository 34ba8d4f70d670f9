//go:build e2e

package dist_test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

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

func TestChartGivesThePlainManifestByDefault(t *testing.T) {
	t.Parallel()
	mustOutside(t, helm+`lint --strict "$CHECKOUT"/conf/chart`)
	rendered := mustOutside(t, template)
	if difference := cmp.Diff(decodeYAML[any](t, checkoutFile(t, "conf/daemonset.yaml")), decodeYAML[any](t, rendered)); difference != "" {
		t.Errorf("conf/daemonset.yaml (-) and the chart (+) differ:\n%s", difference)
	}
	if objects := strings.Count(rendered, "\nkind: "); objects != 1 {
		t.Errorf("the chart has %d objects, want the DaemonSet alone", objects)
	}
}

// pod is what a test needs of the rendered DaemonSet.
type pod struct{ Args, Capabilities, Writable string }

func podOf(t *testing.T, flags string) pod {
	t.Helper()
	type container struct {
		Args            []string
		SecurityContext struct{ Capabilities struct{ Add []string } } `yaml:"securityContext"`
		VolumeMounts    []struct {
			Name      string
			MountPath string `yaml:"mountPath"`
		} `yaml:"volumeMounts"`
	}
	type volume struct {
		Name     string
		HostPath struct{ Path string } `yaml:"hostPath"`
	}
	spec := decodeYAML[struct {
		Spec struct {
			Template struct {
				Spec struct {
					Containers []container
					Volumes    []volume
				}
			}
		}
	}](t, mustOutside(t, template+flags)).Spec.Template.Spec
	agent := spec.Containers[0]
	var writable []string
	for i, mount := range agent.VolumeMounts {
		if source := spec.Volumes[i]; source.Name != mount.Name || mount.MountPath != strings.TrimSuffix("/host"+source.HostPath.Path, "/") {
			t.Errorf("%+v is mounted as %+v", source, mount)
		} else if mount.Name == "plugins" || mount.Name == "conflists" {
			writable = append(writable, source.HostPath.Path)
		}
	}
	args := slices.DeleteFunc(agent.Args, regexp.MustCompile(`^--(host-root|listen)=`).MatchString)
	return pod{strings.Join(args, " "), strings.Join(agent.SecurityContext.Capabilities.Add, " "), strings.Join(writable, " ")}
}

func TestEachChartPresetHasItsFoldersAndNoMorePrivilegeThanItNeeds(t *testing.T) {
	t.Parallel()
	const (
		usual   = " --bin-dir=/opt/cni/bin --conf-dir=/etc/cni/net.d"
		least   = "SYS_CHROOT NET_ADMIN NET_RAW"
		parents = "/opt/cni /etc/cni"
		k3s     = "/var/lib/rancher/k3s/"
	)
	for values, want := range map[string]pod{
		"preset=flannel": {"--install --as-portmap" + usual, least + " DAC_OVERRIDE", parents},
		"preset=calico":  {"--install --as-portmap" + usual, least + " DAC_OVERRIDE", parents},
		"preset=rke2":    {"--install --as-portmap" + usual, least, parents},
		"preset=k3s": {
			"--install --as-portmap --bin-dir=" + k3s + "data/cni --conf-dir=" + k3s + "agent/etc/cni/net.d", least, k3s + "data " + k3s + "agent/etc/cni",
		},
		"preset=flannel,asPortmap=false,rootOwnsFolders=true,criDockerd=true": {"--install" + usual, least + " SYS_PTRACE", parents},
		"preset=rke2,rollback=true,wrap={bridge,firewall}":                    {"--uninstall --as-portmap --wrap=bridge,firewall" + usual, least, parents},
		"preset=rke2,binDir=/srv/a: b/bin/,confDir=/srv/a: b/conf,extraArgs={--json}": {
			"--install --as-portmap --bin-dir=/srv/a: b/bin/ --conf-dir=/srv/a: b/conf --json", least, "/srv/a: b",
		},
	} {
		if got := podOf(t, "--set '"+values+"'"); got != want {
			t.Errorf("%s:\n got %+v\nwant %+v", values, got, want)
		}
	}
}

func TestChartSchemaRefusesBadValuesByName(t *testing.T) {
	t.Parallel()
	for _, value := range []string{"preset=weave", "rolback=true", "rollback=yes", "binDir=opt/cni", "confDir=/cni", "binDir=/opt/..", "port=70000", "wrap=bridge"} {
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
	monitor := decodeYAML[object](t, mustOutside(t, template+flags+"podmonitor.yaml"))
	if difference := cmp.Diff(decodeYAML[object](t, checkoutFile(t, "conf/daemonset.yaml")).Spec["selector"], monitor.Spec["selector"]); difference != "" {
		t.Errorf("the PodMonitor does not select the DaemonSet's pods:\n%s", difference)
	}
}
