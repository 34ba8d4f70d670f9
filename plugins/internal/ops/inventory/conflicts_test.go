package inventory

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// listed is a ruleset that only lists its entries.
type listed struct {
	hostport.Ruleset
	entries []hostport.Entry
}

func (l listed) Entries() []hostport.Entry { return l.entries }

// inventoryOf reads rules such as "a12 c2", in the order in which they match: pod a
// has ports 1 and 2. Pods a to d run, and a is the oldest; x is dead; s has no record.
func inventoryOf(rules string) *Inventory {
	inv := &Inventory{}
	var entries []hostport.Entry
	for rule := range strings.FieldsSeq(rules) {
		name := rule[:1]
		request := hostport.Attachment{ID: hostport.ID{Container: name}, Addresses: []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16")}}
		for _, digit := range rule[1:] {
			request.Mappings = append(request.Mappings, hostport.Mapping{Protocol: hostport.TCP, HostPort: uint16(digit - '0'), ContainerPort: 80})
		}
		entry := hostport.Entry{Store: hostport.Legacy, Owner: hostport.Owner{Container: hostport.RuleID(name)}, Forwards: request.Forwards()}
		a := &AttachmentState{Observed: hostport.Observed{ID: request.ID, RuleOwner: entry.Owner}, Entries: []hostport.Entry{entry}, Owner: Owner{Container: name}}
		if name == "x" {
			a.Liveness.Life = hostport.Dead
		} else if name != "s" {
			a.Liveness.Life, a.Record = hostport.Alive, &hostport.Record{Request: request, Outcome: hostport.Added, Store: hostport.Legacy, Uptime: time.Duration(rule[0])}
		}
		entries, inv.Attachments = append(entries, entry), append(inv.Attachments, a)
	}
	inv.tables = []*table{{listed{entries: entries}, hostport.Legacy, xtables.IPv4, inv.Attachments}}
	inv.findShadows()
	return inv
}

func TestShadowsNameWhoLosesWhichPortsToWhom(t *testing.T) {
	for rules, want := range map[string][]string{
		"a1 b2":     nil,
		"a12 b23":   {"b loses 2/tcp to a, wrongly"},
		"b12 a23":   {"a loses 2/tcp to b"},
		"s1 a1 b12": {"a loses 1/tcp to s", "b loses 1/tcp to s", "b loses 1/tcp to a, wrongly"},
	} {
		var got []string
		inv := inventoryOf(rules)
		for _, shadow := range inv.Shadows {
			got = append(got, shadow.Attachment.ID.Container+" loses "+hostport.Brief(shadow.Forwards)+" to "+shadow.By.ID.Container)
			if inv.isWrongOrder(shadow) {
				got[len(got)-1] += ", wrongly"
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q", rules, got)
		}
	}
}

func TestPodsThatShareAPortAreRestoredTogetherNewestFirst(t *testing.T) {
	for rules, want := range map[string]string{
		"a2 c1":         "c",
		"d1 a1 c1":      "dca",
		"b12 a2 c1":     "cba",
		"b1 a2 c1":      "cb",
		"s1 a1 c1":      "ca",
		"a12 s2 c1":     "ca",
		"x1 c1":         "c, ahead of x",
		"b12 a23 d4 c1": "cba",
	} {
		inv := inventoryOf(rules)
		c := inv.Attachments[len(inv.Attachments)-1]
		c.Damage.Outranked = true
		r := inv.Restoration(hostport.Legacy, []*AttachmentState{c})
		var got string
		for _, plan := range slices.Concat(r.Groups...) {
			got += plan.ID.Container
		}
		for owner, yields := range r.Yielding {
			if yields {
				got += fmt.Sprint(", ahead of ", owner.Container)
			}
		}
		if got != want {
			t.Errorf("%s: for c, got %q, want %q", rules, got, want)
		}
	}
}

func TestRulesAreStrayOnlyIfThePodCanDoWithoutThem(t *testing.T) {
	home4, home6 := hostport.Entry{Store: hostport.Legacy, Family: xtables.IPv4}, hostport.Entry{Store: hostport.Legacy, Family: xtables.IPv6}
	away4, away6 := hostport.Entry{Store: hostport.Nftables, Family: xtables.IPv4}, hostport.Entry{Store: hostport.Nftables, Family: xtables.IPv6}
	dual := []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00::2/64")}
	for _, c := range []struct {
		addresses     []netip.Prefix
		entries, want []hostport.Entry
	}{
		{dual, []hostport.Entry{home4, home6}, nil},
		{dual, []hostport.Entry{away4, away6}, nil},
		{dual, []hostport.Entry{home4, away4, away6}, []hostport.Entry{away4}},
		{dual[:1], []hostport.Entry{home4, home6, away6}, []hostport.Entry{home6, away6}},
	} {
		a := inventoryOf("a1").Attachments[0]
		a.Entries, a.Record.Request.Addresses = c.entries, c.addresses
		if got := a.strays(); !slices.EqualFunc(got, c.want, func(a, b hostport.Entry) bool { return a.Store == b.Store && a.Family == b.Family }) {
			t.Errorf("of %v: got %v", c.entries, got)
		}
	}
}
