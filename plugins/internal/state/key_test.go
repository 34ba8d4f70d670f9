package state

import (
	"strings"
	"testing"
)

func TestAFileNameSpellsOutItsKeyAndStaysInItsFolder(t *testing.T) {
	for _, key := range []Key{
		{"pods", "abc", "eth0", ""}, {"pods", "abc", "", ""}, {"pods", "abc", "eth0", "bridge"},
		{"../..", "/etc/x", "a,b", ""}, {"a b\n", "%2F+", "é\x00", ".json"},
	} {
		if name := key.fileName(); keyIn(name) != key || strings.ContainsAny(name, "/\n\x00") {
			t.Errorf("%q has the name %q, which reads as %q", key, name, keyIn(name))
		}
	}
	for _, name := range []string{"notes.json", "a,b.json", "a,b,%zz.json", Key{Network: strings.Repeat("n", 300)}.fileName()} {
		if key := keyIn(name); key != (Key{}) {
			t.Errorf("%q reads as %q", name, key)
		}
	}
}

func TestAKeyWithNoInterfaceOverlapsAllOfItsContainers(t *testing.T) {
	key := Key{"pods", "abc", "eth0", ""}
	for other, want := range map[Key]bool{
		key: true, {"pods", "abc", "", ""}: true,
		{"pods", "abc", "eth1", ""}: false, {"other", "abc", "", ""}: false, {"pods", "abd", "", ""}: false, {"pods", "abc", "eth0", "bridge"}: false,
	} {
		if key.Overlaps(other) != want || other.Overlaps(key) != want {
			t.Errorf("%q: want %t", other, want)
		}
	}
}
