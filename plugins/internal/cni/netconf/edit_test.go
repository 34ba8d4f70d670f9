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

func parse(t *testing.T, text string) Document {
	t.Helper()
	d, err := ParseDocument([]byte(text), strings.Contains(text, "plugins"))
	if err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return d
}

// edits are texts before and after `install --wrap bridge`.
var edits = map[string][2]string{
	"one line":         {list(`{"type":"portmap"}`), list(`{"type":"portmap-shim"}`)},
	"CRLF and tabs":    {"\r\n" + list("\r\n\t{\"type\"\t:\r\n\"portmap\" }\r\n") + "\r\n", "\r\n" + list("\r\n\t{\"type\"\t:\r\n\"portmap-shim\" }\r\n") + "\r\n"},
	"letter case":      {list(`{"Type":"portmap"},{"type":"Portmap"}`), list(`{"Type":"portmap-shim"},{"type":"Portmap"}`)},
	"escapes":          {list(`{"t\u0079pe":"portma\u0070"}`), list(`{"t\u0079pe":"portma\u0070-shim"}`)},
	"repeated key":     {list(`{"type":"portmap","type":"portmap"},{"type":"portmap","type":"ptp"}`), list(`{"type":"portmap","type":"portmap-shim"},{"type":"portmap","type":"ptp"}`)},
	"two spellings":    {list(`{"type":"portmap","TYPE":"ptp"}`), list(`{"type":"portmap-shim","TYPE":"ptp"}`)},
	"repeated list":    {`{"plugins":[{"type":"portmap"}],"plugins":[{"type":"portmap"}]}`, `{"plugins":[{"type":"portmap"}],"plugins":[{"type":"portmap-shim"}]}`},
	"odd neighbours":   {list(`1e999,null,"é",[],{},{"type":7},{"type":"portmap"}`), list(`1e999,null,"é",[],{},{"type":7},{"type":"portmap-shim"}`)},
	"invalid UTF-8":    {list("{\"a\":\"\xff\",\"type\":\"portmap\"}"), list("{\"a\":\"\xff\",\"type\":\"portmap-shim\"}")},
	"beside ours":      {list(`{"type":"portmap-shim"},{"type":"portmap"}`), list(`{"type":"portmap-shim"},{"type":"portmap-shim"}`)},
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

func TestChangeInsertsOnlyItsOwnBytesAndUndoRemovesThem(t *testing.T) {
	for name, texts := range edits {
		d := parse(t, texts[0])
		changes := d.MissingChanges(true, []string{"bridge"})
		after := d.Apply(changes)
		if string(after.Text) != texts[1] {
			t.Errorf("%s: got %s, want %s", name, after.Text, texts[1])
		}
		if back := after.Undo(changes); string(back.Text) != texts[0] {
			t.Errorf("%s: undone to %s, want %s", name, back.Text, texts[0])
		}
	}
}

func TestWhatIsNoPluginOfTheChainIsLeftAlone(t *testing.T) {
	for _, text := range []string{
		`null`, `{}`, `{"plugins":{"type":"portmap"}}`, `{"type":"portmap","plugins":[]}`, `{"plugins":[],"Plugins":[{"type":"portmap"}]}`,
		list(`{"type":"flannel","note":"\"type\":\"portmap\"","ipam":{"type":"portmap"},"delegate":{"type":"bridge"}}`),
		list(`{"type":"iptables-shim","delegate":{"type":"portmap"}},{"type":"iptables-shim","delegate":{"type":"bridge"}}`),
	} {
		if changes := parse(t, text).MissingChanges(true, []string{"bridge"}); changes != nil {
			t.Errorf("%s: got %+v", text, changes)
		}
	}
}

func TestUndoOfWhatWasWrittenByHandMeansTheSameToARuntime(t *testing.T) {
	for text, want := range map[string]string{
		list(`{"type":"portmap\u002dshim"}`): list(`{"type":"portmap"}`),
		list(`{"type":"iptables-shim"}`):     list(`{"type":"iptables-shim"}`),
		list(`{"delegate":{"type":"portmap-shim"},"capabilities":{"portMappings":true},"type":"iptables-shim","logLevel":"debug"}`): list(`{"type":"portmap", "capabilities": {"portMappings":true}}`),
		list(`{"type":"iptables-shim","delegate":{"capabilities":{"ips":true}, "type":"ptp"}}`):                                     list(`{"type":"ptp"}`),
		list(`{"type":"iptables-shim","delegate":{"type":"ptp", "capabilities":{"ips":true} }}`):                                    list(`{"type":"ptp" }`),
		`{"name":"n","cniVersion":"1.0.0","type":"iptables-shim","delegate":{"name":"x","type":"ptp"}}`:                             `{"name":"n","type":"ptp", "cniVersion": "1.0.0"}`,
	} {
		d := parse(t, text)
		if got := string(d.Undo(d.PresentChanges()).Text); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestCapabilityEditedOnEitherCopyOutlastsTheUndo(t *testing.T) {
	d := parse(t, list(`{"type":"ptp","capabilities":{"ips": true}}`))
	changes := d.MissingChanges(false, []string{"ptp"})
	for _, copied := range []string{`"ips":true`, `"ips": true`} {
		edited := parse(t, strings.Replace(string(d.Apply(changes).Text), copied, `"mac":true`, 1))
		if got, want := string(edited.Undo(changes).Text), list(`{"type":"ptp","capabilities":{"mac":true}}`); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func randomList(random *rand.Rand) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	space := func() string { return pick("", " ", "\r\n", "\t") }
	var plugins []string
	for range 1 + random.IntN(4) {
		members := []string{pick(`"note":"portmap"`, `"ipam":{"type":"portmap"}`, `"capabilities":{"ips":true}`, `"CAPABILITIES": {"mac": true}`)}
		for range 1 + random.IntN(3) {
			members = append(members, space()+pick(`"type"`, `"Type"`, `"TYPE"`, `"\u0074ype"`)+space()+":"+space()+pick(`"portmap"`, `"\u0070ortmap"`, `"bridge"`, `"ptp"`)+space())
		}
		random.Shuffle(len(members), reflect.Swapper(members))
		plugins = append(plugins, space()+"{"+strings.Join(members, ",")+"}"+space())
	}
	return space() + list(strings.Join(plugins, ",")) + space()
}

func TestLibcniSeesJustTheIntendedChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	load := func(d Document) []*libcni.PluginConfig {
		loaded, err := libcni.NetworkConfFromBytes(d.Text)
		if err != nil {
			t.Fatalf("%v in %s", err, d.Text)
		}
		return loaded.Plugins
	}
	for range 500 {
		d := parse(t, randomList(random))
		after := load(d.Apply(d.MissingChanges(true, []string{"bridge"})))
		for i, before := range load(d) {
			want := map[string]string{"portmap": "portmap-shim", "bridge": "iptables-shim", "ptp": "ptp"}[before.Network.Type]
			if got := after[i].Network; got.Type != want || !maps.Equal(got.Capabilities, before.Network.Capabilities) {
				t.Fatalf("plugin %d of %s became %s", i, d.Text, after[i].Bytes)
			}
		}
	}
}

func FuzzUndoGivesBackTheSameBytes(f *testing.F) {
	for _, texts := range edits {
		f.Add([]byte(texts[0]), true)
		f.Add([]byte(texts[1]), false)
	}
	f.Fuzz(func(t *testing.T, text []byte, isList bool) {
		d, err := ParseDocument(text, isList)
		changes := d.MissingChanges(true, []string{"bridge"})
		after := d.Apply(changes)
		if err != nil {
			return
		}
		if !json.Valid(after.Text) || after.MissingChanges(true, []string{"bridge"}) != nil {
			t.Fatalf("%q became %q", text, after.Text)
		}
		if back := after.Undo(changes); string(back.Text) != string(text) {
			t.Fatalf("%q came back as %q", text, back.Text)
		}
		if bare := d.Undo(d.PresentChanges()); !json.Valid(bare.Text) {
			t.Fatalf("%q was undone to %q", text, bare.Text)
		}
	})
}
