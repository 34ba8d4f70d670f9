package netconf

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
)

func list(plugins string) string { return `{"name":"n","plugins":[` + plugins + `]}` }

func undoAll(t *testing.T, text string) string {
	t.Helper()
	undone, err := Undo([]byte(text), func(string, Change) bool { return true })
	if err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return string(undone)
}

// edits are texts before and after an earlier release's `install --wrap bridge`.
var edits = map[string][2]string{
	"one line":         {list(`{"type":"portmap"}`), list(`{"type":"portmap-shim"}`)},
	"CRLF and tabs":    {"\r\n" + list("\r\n\t{\"type\"\t:\r\n\"portmap\" }\r\n") + "\r\n", "\r\n" + list("\r\n\t{\"type\"\t:\r\n\"portmap-shim\" }\r\n") + "\r\n"},
	"letter case":      {list(`{"Type":"portmap"},{"type":"Portmap"}`), list(`{"Type":"portmap-shim"},{"type":"Portmap"}`)},
	"escapes":          {list(`{"t\u0079pe":"portmap"}`), list(`{"t\u0079pe":"portmap-shim"}`)},
	"repeated key":     {list(`{"type":"portmap","type":"portmap"},{"type":"portmap","type":"ptp"}`), list(`{"type":"portmap","type":"portmap-shim"},{"type":"portmap","type":"ptp"}`)},
	"two spellings":    {list(`{"type":"portmap","TYPE":"ptp"}`), list(`{"type":"portmap-shim","TYPE":"ptp"}`)},
	"repeated list":    {`{"plugins":[{"type":"portmap"}],"plugins":[{"type":"portmap"}]}`, `{"plugins":[{"type":"portmap"}],"plugins":[{"type":"portmap-shim"}]}`},
	"odd neighbours":   {list(`1e999,null,"é",[],{},{"type":7},{"type":"portmap"}`), list(`1e999,null,"é",[],{},{"type":7},{"type":"portmap-shim"}`)},
	"invalid UTF-8":    {list("{\"a\":\"\xff\",\"type\":\"portmap\"}"), list("{\"a\":\"\xff\",\"type\":\"portmap-shim\"}")},
	"single plugin":    {` {"name":"portmap","type":"portmap"}`, ` {"name":"portmap","type":"portmap-shim"}`},
	"wrap":             {list(`{ "type":"bridge" }`), list(`{"type": "iptables-shim", "delegate": { "type":"bridge" }}`)},
	"wrap, capability": {list(`{"type":"bridge","Capabilities":{ "ips":true }}`), list(`{"type": "iptables-shim", "capabilities": {"ips":true}, "delegate": {"type":"bridge","Capabilities":{ "ips":true }}}`)},
	"Multus": {
		list(`{"type":"multus","delegates":[` + list(`{"type":"portmap"}`) + `,{"name":"m","type":"bridge"}]},{"type":"portmap"}`),
		list(`{"type":"multus","delegates":[` + list(`{"type":"portmap-shim"}`) + `,{"type": "iptables-shim", "name": "m", "delegate": {"name":"m","type":"bridge"}}]},{"type":"portmap-shim"}`),
	},
	"wrap, single": {
		`{"name":"n","cniVersion":"1.0.0","type":"bridge"}` + "\n",
		`{"type": "iptables-shim", "cniVersion": "1.0.0", "name": "n", "delegate": {"name":"n","cniVersion":"1.0.0","type":"bridge"}}` + "\n",
	},
}

func TestUndoRemovesOnlyTheBytesThatAnInstallAdded(t *testing.T) {
	for name, texts := range edits {
		if got := undoAll(t, texts[1]); got != texts[0] {
			t.Errorf("%s: undone to %s, want %s", name, got, texts[0])
		}
	}
}

func TestWhatIsNoPluginOfTheChainIsLeftAlone(t *testing.T) {
	for _, text := range []string{
		`null`, `{}`, `{"plugins":{"type":"portmap-shim"}}`, list(`{"type":"iptables-shim"}`),
		list(`{"type":"flannel","note":"\"type\":\"portmap-shim\"","ipam":{"type":"portmap-shim"},"delegate":{"type":"portmap-shim"}}`),
	} {
		if got := undoAll(t, text); got != text {
			t.Errorf("%s became %s", text, got)
		}
	}
}

func TestUndoKeepsTheKeysThatWereWrittenOnAWrapper(t *testing.T) {
	for text, want := range map[string]string{
		list(`{"type":"portmap\u002dshim"}`): list(`{"type":"portmap"}`),
		list(`{"delegate":{"type":"portmap-shim"},"capabilities":{"portMappings":true},"type":"iptables-shim","logLevel":"debug"}`): list(`{"type":"portmap", "capabilities": {"portMappings":true}, "logLevel": "debug"}`),
		list(`{"type":"iptables-shim","capabilities":{"mac":true},"delegate":{"capabilities":{"ips":true}, "type":"ptp"}}`):         list(`{"capabilities":{"mac":true}, "type":"ptp"}`),
		`{"name":"n","cniVersion":"1.0.0","type":"iptables-shim","delegate":{"name":"x","type":"ptp"}}`:                             `{"name":"n","type":"ptp", "cniVersion": "1.0.0"}`,
	} {
		if got := undoAll(t, text); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestUndoLeavesTheChangesThatAreNotWanted(t *testing.T) {
	const firewall = `{"type":"iptables-shim","delegate":{"type":"firewall"}},`
	text := list(`{"type":"iptables-shim","delegate":{"type":"ptp"}},` + firewall + `{"type":"portmap-shim"}`)
	got, _ := Undo([]byte(text), func(network string, c Change) bool { return network == "n" && c == Change{Wrap, "ptp"} })
	if want := list(`{"type":"ptp"},` + firewall + `{"type":"portmap-shim"}`); string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func randomList(random *rand.Rand) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	space := func() string { return pick("", " ", "\r\n", "\t") }
	var plugins []string
	for range 1 + random.IntN(4) {
		members := []string{pick(`"note":"portmap-shim"`, `"ipam":{"type":"portmap-shim"}`, `"capabilities":{"ips":true}`, `"CAPABILITIES": {"mac": true}`)}
		members = append(members, `"delegate":{"type":"bridge"}`)
		for range 1 + random.IntN(3) {
			key, value := pick(`"type"`, `"Type"`, `"TYPE"`, `"\u0074ype"`), pick(`"portmap-shim"`, `"\u0070ortmap-shim"`, `"iptables-shim"`, `"ptp"`)
			members = append(members, space()+key+space()+":"+space()+value+space())
		}
		random.Shuffle(len(members), reflect.Swapper(members))
		plugins = append(plugins, space()+"{"+strings.Join(members, ",")+"}"+space())
	}
	return space() + list(strings.Join(plugins, ",")) + space()
}

func TestLibcniSeesJustTheIntendedChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	load := func(text string) []*libcni.PluginConfig {
		loaded, err := libcni.NetworkConfFromBytes([]byte(text))
		if err != nil {
			t.Fatalf("%v in %s", err, text)
		}
		return loaded.Plugins
	}
	for range 500 {
		text := randomList(random)
		after := load(undoAll(t, text))
		for i, before := range load(text) {
			want := map[string]string{"portmap-shim": "portmap", "iptables-shim": "bridge", "ptp": "ptp"}[before.Network.Type]
			if got := after[i].Network; got.Type != want || !maps.Equal(got.Capabilities, before.Network.Capabilities) {
				t.Fatalf("plugin %d of %s became %s", i, text, after[i].Bytes)
			}
		}
	}
}

func FuzzUndoLeavesValidJSON(f *testing.F) {
	for _, texts := range edits {
		f.Add([]byte(texts[1]))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if undone, err := Undo(text, func(string, Change) bool { return true }); err == nil && !json.Valid(undone) {
			t.Fatalf("%q was undone to %q", text, undone)
		}
	})
}
