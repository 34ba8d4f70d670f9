package netconf

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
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

func loadSamples(t *testing.T) []List {
	dir := t.TempDir()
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
	return lists
}

func TestLoadReadsWhatARuntimeWould(t *testing.T) {
	want := map[string]string{
		"plain.conflist": "a 1.0.0 ptp portmap", "typed.conflist": "a 0.1.0 portmap", "repeated.conflist": "b 0.1.0 bridge",
		"versions.conflist": "a 1.0.0 ptp", "higher.conflist": "a 1.1.0 ptp", "folder.conflist": "more 0.1.0 ptp firewall",
		"inlined.conflist": "more 0.1.0 ptp", "single.conf": "lo 0.3.1 loopback", "single.json": "lo 0.1.0 loopback",
	}
	got := map[string]string{}
	for _, list := range loadSamples(t) {
		name := filepath.Base(list.Path)
		if strings.HasPrefix(name, "bad-") != (list.Err != nil) {
			t.Errorf("%s: the error is %v", name, list.Err)
		}
		for _, p := range list.Plugins {
			got[name] = cmp.Or(got[name], list.Name+" "+list.Version) + " " + p.Type
		}
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	want := map[string]string{
		"bad-comma.conflist": "line 2, column 31", "bad-bom.conflist": "byte order mark", "bad-empty.conflist": "line 1, column 1",
		"bad-case.conflist": "no name", "bad-type.conflist": "missing 'type'", "bad-number.conflist": "cniVersion",
		"bad-flag.conflist": `"capabilities" has a JSON string`,
	}
	for _, list := range loadSamples(t) {
		if got, part := fmt.Sprint(list.Err), want[filepath.Base(list.Path)]; !strings.Contains(got, part) {
			t.Errorf("%s: got %q, want %q in it", list.Path, got, part)
		}
	}
}
