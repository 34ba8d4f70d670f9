package hostport

import (
	"net/netip"
	"strings"
	"testing"
)

func TestLabelNamesItsNameAndNoOther(t *testing.T) {
	for name, readable := range map[string]bool{
		"Pod_1.a-b": true, strings.Repeat("x", 20): true,
		strings.Repeat("x", 21): false, "a b": false, `a"b`: false, "a\nb": false, "é": false, "#0123456789": false,
	} {
		label := RuleIDOf(name, 20)
		if (string(label) == name) != readable || label.IsDigest() == readable || !label.Names(name) || label.Names(name+"x") {
			t.Errorf("%q has the label %q", name, label)
		}
	}
	if RuleID("").Names("") || RuleID("#").Names("pod") {
		t.Error("a label that says nothing names something")
	}
}

func TestEntryBelongsToTheAttachmentThatItsRulesAllow(t *testing.T) {
	id := ID{Network: "pods", Container: "c1", Interface: "eth0"}
	bare := Attachment{ID: id}
	at := func(address string, mappings ...Mapping) Attachment {
		return Attachment{ID: id, Addresses: []netip.Prefix{netip.MustParsePrefix(address)}, Mappings: mappings}
	}
	port := Mapping{Protocol: TCP, HostPort: 80, ContainerPort: 80}
	ours, stock := Owner{Network: "pods", Container: "c1", Interface: "eth0"}, Owner{Network: "pods", Container: "c1"}
	for _, c := range []struct {
		name  string
		store Store
		owner Owner
		a     Attachment
		want  bool
	}{
		{"ours", Legacy, ours, bare, true},
		{"ours, at an earlier address", Nftables, ours, at("10.88.0.9/16"), true},
		{"ours, by tags", Nftables, Owner{Network: Digest("pods", 4), Container: "c1", Interface: Digest("eth0", 4)}, bare, true},
		{"another container's", Legacy, Owner{Network: "pods", Container: "c10", Interface: "eth0"}, bare, false},
		{"another network's", Legacy, Owner{Network: "storage", Container: "c1", Interface: "eth0"}, bare, false},
		{"another interface's", Legacy, Owner{Network: "pods", Container: "c1", Interface: "net1"}, bare, false},
		{"any interface's, if none is named", Legacy, ours, Attachment{ID: ID{Network: "pods", Container: "c1"}}, true},
		{"a chain with the hash", Legacy, Owner{Hash: ChainHash(id)[:21]}, bare, true},
		{"a chain with another hash", Legacy, Owner{Hash: "0123456789abcdef01234"}, bare, false},
		{"nobody's", Legacy, Owner{}, bare, false},
		{"stock's, with nothing to compare", Nftables, Owner{Container: "c1"}, bare, true},
		{"stock's, at the address", Nftables, Owner{Container: "c1"}, at("10.88.0.2/16", port), true},
		{"stock's, at another address", Nftables, Owner{Container: "c1"}, at("10.88.0.9/16", port), false},
		{"stock's one chain for the network", Legacy, stock, at("10.88.0.9/16", port), true},
		{"stock's chain, to an interface without ports", Legacy, stock, at("10.88.0.9/16"), false},
	} {
		if got := c.a.Owns(InstalledRules{Store: c.store, Owner: c.owner, DNATRules: []DNATRule{tcp(80, web)}}); got != c.want {
			t.Errorf("%s: got %v", c.name, got)
		}
	}
}
