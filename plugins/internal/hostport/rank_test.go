package hostport

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// surveyOf reads rules such as "a12 c2", in the order in which they match: pod a
// has ports 1 and 2. Pods a to d are alive, oldest first; x is dead and older than
// all, and s has no record.
func surveyOf(rules string) (s *Survey, entries []Entry) {
	s = &Survey{}
	for _, name := range "xabcd" {
		h := &Holding{ID: ID{Container: string(name)}, Record: &Record{Outcome: Added, Store: Legacy}}
		if h.Verdict.Life = Alive; name == 'x' {
			h.Verdict.Life = Dead
		}
		s.Holdings = append(s.Holdings, h)
	}
	for rule := range strings.FieldsSeq(rules) {
		entry := Entry{Store: Legacy, Owner: Owner{Container: RuleID(rule[:1])}}
		for _, digit := range rule[1:] {
			entry.Forwards = append(entry.Forwards, tcp(uint16(digit-'0'), web))
		}
		entries, s.ranked = append(entries, entry), append(s.ranked, rankedEntry{entry, s.holdingOf(entry, nil)})
	}
	return s, entries
}

func TestOlderPodsMakeWayAndKeepTheirOwnOrder(t *testing.T) {
	for rules, want := range map[string]string{
		"c1 b1 a1":      "",
		"a2 c1":         "",
		"a1 b1":         "",
		"d1 c1":         "",
		"d1 a1 c1":      "a",
		"a1 b1 c1":      "ba",
		"b12 a2 c1":     "ba",
		"b12 c1 a2":     "ba",
		"b1 a2 c1":      "b",
		"s1 c1":         "",
		"s1 a1 c1":      "a",
		"a12 s2 c1":     "",
		"a12 x2 c1":     "",
		"b12 a23 s3 c1": "",
	} {
		s, entries := surveyOf(rules)
		var got string
		for _, h := range s.inTheWayOf(s.Holdings[3], entries) {
			got += h.Name()
		}
		if got != want {
			t.Errorf("%s: for c, %q go back, want %q", rules, got, want)
		}
	}
}

func TestShadowsNameWhoLosesWhichPortsToWhom(t *testing.T) {
	for rules, want := range map[string][]string{
		"a1 b2":     nil,
		"a12 b23":   {"b loses 2/tcp to a"},
		"s1 a1 b12": {"a loses 1/tcp to s", "b loses 1/tcp to s", "b loses 1/tcp to a"},
	} {
		s, _ := surveyOf(rules)
		var got []string
		for _, shadow := range s.Shadows() {
			got = append(got, shadow.Holding.Name()+" loses "+Brief(shadow.Forwards)+" to "+shadow.By.Name())
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q", rules, got)
		}
	}
}

func TestRulesAreStrayOnlyIfThePodCanDoWithoutThem(t *testing.T) {
	home4, home6 := Entry{Store: Legacy, Family: xtables.IPv4}, Entry{Store: Legacy, Family: xtables.IPv6}
	away4, away6 := Entry{Store: Nftables, Family: xtables.IPv4}, Entry{Store: Nftables, Family: xtables.IPv6}
	dual := []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00::2/64")}
	for _, c := range []struct {
		addresses     []netip.Prefix
		entries, want []Entry
	}{
		{dual, []Entry{home4, home6}, nil},
		{dual, []Entry{away4, away6}, nil},
		{dual, []Entry{home4, away4, away6}, []Entry{away4}},
		{dual[:1], []Entry{home4, home6, away6}, []Entry{home6, away6}},
	} {
		h := Holding{
			Entries: c.entries, Verdict: Liveness{Life: Alive},
			Record: &Record{Request: Attachment{Addresses: c.addresses, Mappings: Mappings{{Protocol: TCP, HostPort: 8080, ContainerPort: 80}}}, Outcome: Added, Store: Legacy},
		}
		if got := h.Strays(); !slices.EqualFunc(got, c.want, func(a, b Entry) bool { return a.Store == b.Store && a.Family == b.Family }) {
			t.Errorf("of %v: got %v", c.entries, got)
		}
	}
}
