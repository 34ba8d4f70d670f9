package netfilter

import (
	"bytes"
	"reflect"
	"testing"
)

// The seeds in testdata/fuzz are what a kernel sent for this package's test rules.

func familyFor(ipv6 bool) Family {
	if ipv6 {
		return IPv6
	}
	return IPv4
}

// The dump's buffer is used again, so a rule must keep nothing of it.
func FuzzNFTRule(f *testing.F) {
	f.Fuzz(func(t *testing.T, ipv6 bool, item []byte) {
		buffer := bytes.Clone(item)
		rule := decodeNFT(familyFor(ipv6), buffer)
		clear(buffer)
		if again := decodeNFT(familyFor(ipv6), item); !reflect.DeepEqual(rule, again) {
			t.Errorf("%+v became %+v", again, rule)
		}
	})
}

func FuzzLegacyTable(f *testing.F) {
	f.Fuzz(func(t *testing.T, ipv6 bool, header, entries []byte) {
		table, err := indexLegacy(familyFor(ipv6), header, entries)
		if err != nil {
			return
		}
		names, _ := table.Names(t.Context())
		rules := 0
		for _, name := range names {
			chain, _ := table.Chain(t.Context(), name)
			rules += len(chain.Rules)
			_, _ = table.DropsByDefault(name)
		}
		if has, _ := table.HasRules(); has != (rules > 0) || rules*layoutV4.matches > len(entries) {
			t.Errorf("%d rules in %d bytes, and HasRules is %v", rules, len(entries), has)
		}
	})
}
