package state

import (
	"strings"
	"testing"
)

func keyOf(network, container, link, delegate string) Key {
	return Key{Network: network, Container: container, Interface: link, Delegate: delegate}
}

func TestAFileNameSpellsOutItsKeyAndStaysInItsFolder(t *testing.T) {
	for _, key := range []Key{
		keyOf("pods", "abc", "eth0", ""), keyOf("pods", "abc", "", ""), keyOf("pods", "abc", "eth0", "bridge"),
		keyOf("../..", "/etc/x", "a,b", ""), keyOf("a b\n", "%2F+", "é\x00", ".json"),
	} {
		if name := fileName(key); keyIn(name) != key || strings.ContainsAny(name, "/\n\x00") {
			t.Errorf("%q has the name %q, which reads as %q", key, name, keyIn(name))
		}
	}
	for _, name := range []string{"notes.json", "a,b.json", "a,b,%zz.json", fileName(Key{Network: strings.Repeat("n", 300)})} {
		if key := keyIn(name); key != (Key{}) {
			t.Errorf("%q reads as %q", name, key)
		}
	}
}

func TestAKeyWithNoInterfaceOverlapsAllOfItsContainers(t *testing.T) {
	key := keyOf("pods", "abc", "eth0", "")
	for other, want := range map[Key]bool{
		key: true, keyOf("pods", "abc", "", ""): true,
		keyOf("pods", "abc", "eth1", ""): false, keyOf("other", "abc", "", ""): false, keyOf("pods", "abd", "", ""): false, keyOf("pods", "abc", "eth0", "bridge"): false,
	} {
		if key.Overlaps(other) != want || other.Overlaps(key) != want {
			t.Errorf("%q: want %t", other, want)
		}
	}
}
