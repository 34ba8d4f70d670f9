package netconf

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
)

var samples = map[string]string{
	"plain.conflist":      `{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ptp", "ipam": {"type": "dhcp"}}, {"type": "portmap", "capabilities": {"portMappings": true}}]}`,
	"typed.conflist":      "\r\n{\r\n\t\"name\": \"a\", \"plugins\": [{\"TYPE\": \"port\\u006dap\", \"Capabilities\": {\"portMappings\": false}}]}\r\n",
	"repeated.conflist":   `{"name": "a", "name": "b", "plugins": [{"type": "ptp", "type": "bridge"}]}`,
	"versions.conflist":   `{"cniVersion": "0.4.0", "cniVersions": ["0.3.1", "1.0.0", "9.0.0"], "name": "a", "plugins": [{"type": "ptp"}]}`,
	"higher.conflist":     `{"cniVersion": "1.1.0", "cniVersions": ["0.3.1"], "name": "a", "plugins": [{"type": "ptp"}]}`,
	"folder.conflist":     `{"name": "more", "plugins": [{"type": "ptp"}]}`,
	"inlined.conflist":    `{"name": "more", "loadOnlyInlinedPlugins": true, "plugins": [{"type": "ptp"}]}`,
	"more/10.conf":        `{"type": "firewall"}`,
	"more/20.txt":         `{"type": "ignored"}`,
	"single.conf":         `{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}`,
	"single.json":         `{"name": "lo", "type": "loopback"}`,
	"ignored.conflist~":   `{`,
	"bad-case.conflist":   `{"Name": "a", "plugins": [{"type": "ptp"}]}`,
	"bad-case2.conflist":  `{"name": "a", "Plugins": [{"type": "ptp"}]}`,
	"bad-comma.conflist":  "{\"name\": \"a\",\n  \"plugins\": [{\"type\": \"ptp\"},]}",
	"bad-bom.conflist":    "\ufeff" + `{"name": "a", "plugins": [{"type": "ptp"}]}`,
	"bad-empty.conflist":  ``,
	"bad-array.conflist":  `[]`,
	"bad-none.conflist":   `{"name": "a", "plugins": []}`,
	"bad-type.conflist":   `{"name": "a", "plugins": [{"bridge": "br0"}]}`,
	"bad-flag.conflist":   `{"name": "a", "plugins": [{"type": "portmap", "capabilities": {"portMappings": "true"}}]}`,
	"bad-number.conflist": `{"cniVersion": 1.0, "name": "a", "plugins": [{"type": "ptp"}]}`,
	"bad-list.conf":       `{"name": "a", "plugins": [{"type": "ptp"}]}`,
}

func loadSamples(t *testing.T) (dir string, lists []List) {
	dir = t.TempDir()
	for name, text := range samples {
		path := filepath.Join(dir, name)
		if err := cmp.Or(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	lists, err := Load(dir)
	if err != nil {
		t.Fatal(err)
	}
	return dir, lists
}

func byLibcni(path string) string {
	list, err := libcni.NetworkConfFromFile(path)
	if filepath.Ext(path) != ".conflist" {
		text, _ := os.ReadFile(path)
		var single *libcni.PluginConfig
		if single, err = libcni.NetworkPluginConfFromBytes(text); err == nil {
			list = &libcni.NetworkConfigList{Name: single.Network.Name, CNIVersion: single.Network.CNIVersion, Plugins: []*libcni.PluginConfig{single}}
		}
	}
	if err != nil {
		return "refused"
	}
	reading := list.Name + " " + cmp.Or(list.CNIVersion, "0.1.0")
	for _, p := range list.Plugins {
		reading += fmt.Sprint(" ", p.Network.Type, p.Network.Capabilities, p.Network.IPAM.Type)
	}
	return reading
}

func TestReadingIsLibcnis(t *testing.T) {
	dir, lists := loadSamples(t)
	paths, _ := libcni.ConfFiles(dir, []string{".conflist", ".conf", ".json"})
	if len(lists) != len(paths) {
		t.Fatalf("got %d files, want %q", len(lists), paths)
	}
	for _, list := range lists {
		got := list.Name + " " + list.Version
		for _, p := range list.Plugins {
			got += fmt.Sprint(" ", p.Type, p.Capabilities, p.IPAM.Type)
		}
		if list.Err != nil {
			got = "refused"
		}
		name := filepath.Base(list.Path)
		if want := byLibcni(list.Path); got != want || strings.HasPrefix(name, "bad-") != (list.Err != nil) {
			t.Errorf("%s: got %q (%v), want %q", name, got, list.Err, want)
		}
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	want := map[string]string{
		"bad-comma.conflist": "line 2, column 31", "bad-bom.conflist": "byte order mark", "bad-empty.conflist": "line 1, column 1",
		"bad-case.conflist": `no "name"`, "bad-type.conflist": `plugin 1: it has no "type"`, "bad-number.conflist": `"cniVersion"`,
	}
	_, lists := loadSamples(t)
	for _, list := range lists {
		if got, part := fmt.Sprint(list.Err), want[filepath.Base(list.Path)]; !strings.Contains(got, part) {
			t.Errorf("%s: got %q, want %q in it", list.Path, got, part)
		}
	}
}
