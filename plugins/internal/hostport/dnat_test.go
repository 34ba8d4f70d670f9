package hostport

import (
	"fmt"
	"net/netip"
	"testing"
)

func tcp(port uint16, target string) DNATRule {
	return DNATRule{Port: Port{TCP, port}, Target: netip.MustParseAddrPort(target)}
}

func udp(port uint16, target string) DNATRule {
	f := tcp(port, target)
	f.Protocol = UDP
	return f
}

func on(hostIP string, f DNATRule) DNATRule {
	f.HostIP = netip.MustParseAddr(hostIP)
	return f
}

const web = "10.88.0.2:80"

func TestForwardsContestOnlyIfOnePacketSuitsBoth(t *testing.T) {
	for _, c := range []struct {
		a, b DNATRule
		want bool
	}{
		{tcp(80, web), tcp(80, "10.88.0.3:81"), true},
		{tcp(80, web), tcp(81, web), false},
		{tcp(80, web), udp(80, web), false},
		{tcp(80, web), on("192.0.2.1", tcp(80, web)), true},
		{on("192.0.2.1", tcp(80, web)), on("192.0.2.1", tcp(80, web)), true},
		{on("192.0.2.9", tcp(80, web)), on("192.0.2.1", tcp(80, web)), false},
	} {
		if (len(IndexOf([]DNATRule{c.a}).Overlapping([]DNATRule{c.b})) > 0) != c.want || (len(Overlaps([][]DNATRule{{c.a}, {c.b}})[0]) > 0) != c.want {
			t.Errorf("%s and %s: want %v", c.a, c.b, c.want)
		}
	}
}

func TestBriefFoldsRangesAndStaysShort(t *testing.T) {
	var scattered []DNATRule
	for i := range uint16(7) {
		scattered = append(scattered, tcp(1+2*i, web))
	}
	for want, dnats := range map[string][]DNATRule{
		"":                 nil,
		"80-81/tcp":        {tcp(81, "10.88.0.2:81"), tcp(80, web), tcp(80, web)},
		"80/tcp, 81/tcp":   {tcp(80, web), tcp(81, web)},
		"80/tcp, 80/udp":   {udp(80, web), tcp(80, web), tcp(80, "[fd00::2]:80")},
		"1/tcp, 65535/tcp": {tcp(65535, web), tcp(1, "10.88.0.2:82")},
		"1/tcp, 3/tcp, 5/tcp, 7/tcp, 9/tcp, 11/tcp":   scattered[:6],
		"1/tcp, 3/tcp, 5/tcp, 7/tcp, 9/tcp, and more": scattered,
	} {
		if got := Brief(dnats); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestBriefNamesADualStackRangeOnce(t *testing.T) {
	dnats := []DNATRule{tcp(80, web), tcp(81, "10.88.0.2:81"), tcp(80, "[fd00::2]:80"), tcp(81, "[fd00::2]:81")}
	if got := Brief(dnats); got != "80-81/tcp" {
		t.Errorf("got %q", got)
	}
}

func TestPlansPutEachFamilysSpecificMappingsFirst(t *testing.T) {
	a := Attachment{Addresses: []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16"), netip.MustParsePrefix("fd00::2/64")}}
	for i, hostIP := range []string{"", "0.0.0.0", "::", "192.0.2.1", "2001:db8::1"} {
		address, _ := netip.ParseAddr(hostIP)
		a.Mappings = append(a.Mappings, Mapping{TCP, address, uint16(1 + i), 80})
	}
	for i, want := range []string{"[192.0.2.1:4/tcp 1/tcp 2/tcp]", "[[2001:db8::1]:5/tcp 1/tcp 3/tcp]"} {
		if desired := a.Desired()[i]; fmt.Sprint(desired.DNATRules) != want || desired.DNATRules[0].Target.Addr() != a.Addresses[i].Addr() {
			t.Errorf("%s: got %v, want %s", desired.Family, desired.DNATRules, want)
		}
	}
}

func TestOnlyClientsThatWouldMissTheReplyAreMasqueraded(t *testing.T) {
	const everyone = FromSubnet | FromLocalhost | FromElsewhere
	for _, c := range []struct {
		address, hostIP string
		options         Options
		want            Sources
		localhost       bool
	}{
		{"10.88.0.2/16", "0.0.0.0", Options{SNAT: true}, FromSubnet | FromLocalhost, true},
		{"10.88.0.2/16", "127.0.0.2", Options{SNAT: true}, FromSubnet | FromLocalhost, true},
		{"10.88.0.2/16", "192.0.2.1", Options{SNAT: true, MasqAll: true}, everyone, false},
		{"10.88.0.2/16", "0.0.0.0", Options{MasqAll: true}, 0, false},
		{"10.88.0.2/0", "0.0.0.0", Options{SNAT: true}, everyone, true},
		{"fd00::2/64", "::", Options{SNAT: true}, FromSubnet, false},
	} {
		desired := Attachment{
			Addresses: []netip.Prefix{netip.MustParsePrefix(c.address)},
			Mappings:  Mappings{{TCP, netip.MustParseAddr(c.hostIP), 8080, 80}}, Options: c.options,
		}.Desired()[0]
		if desired.DNATRules[0].Masquerades != c.want || desired.ServesLocalhost() != c.localhost {
			t.Errorf("%+v: masquerades %03b, serves localhost %v", c, desired.DNATRules[0].Masquerades, desired.ServesLocalhost())
		}
	}
}

func TestCheckNamesTheFirstDifference(t *testing.T) {
	marked := tcp(80, web)
	marked.Masquerades = FromSubnet
	both := []DNATRule{on("192.0.2.1", tcp(80, "10.88.0.2:81")), tcp(80, web)}
	reversed := []DNATRule{both[1], both[0]}
	for _, c := range []struct {
		want, have []DNATRule
		conditions []string
		stock      bool
		fault      string
	}{
		{want: both, have: both},
		{want: both, have: reversed, stock: true},
		{want: both, have: reversed, fault: "192.0.2.1:80/tcp goes to 10.88.0.2:80 and not to 10.88.0.2:81"},
		{want: both, have: both[:1], fault: "80/tcp is missing"},
		{want: []DNATRule{on("192.0.2.1", tcp(80, web))}, have: both[1:], fault: "192.0.2.1:80/tcp is open on every address"},
		{want: []DNATRule{marked}, have: both[1:], fault: "80/tcp is not masqueraded"},
		{want: both[1:], have: []DNATRule{both[1], udp(80, web)}, fault: "80/udp is not in the request"},
		{want: both, have: both, conditions: []string{"-s", "192.0.2.0/24"}, fault: "conditionsV4 is not applied"},
		{want: both, have: both, conditions: []string{"-s", "0.0.0.0/0"}},
	} {
		installed := InstalledRules{Store: Legacy, DNATRules: c.have}
		if !c.stock {
			installed.Owner.Interface = "eth0"
		}
		desired := DesiredRules{Attachment: Attachment{Options: Options{ConditionsV4: c.conditions}}, DNATRules: c.want}
		got := desired.Difference(installed)
		if desired.LacksConditions(installed) {
			got += "conditionsV4 is not applied"
		}
		if got != c.fault {
			t.Errorf("want %v, have %v: got %q, want %q", c.want, c.have, got, c.fault)
		}
	}
}

func TestAFencesDigestChangesWithItsTargetsAndItsRanges(t *testing.T) {
	digests := map[string]bool{}
	for _, wanted := range [][]DNATRule{
		{tcp(8080, "10.0.0.2:80")},
		{tcp(8080, "10.0.0.2:81")},
		{tcp(8080, "10.0.0.2:80"), tcp(8081, "10.0.0.2:81")},
	} {
		digests[Fence{Wanted: wanted}.Digest()] = true
	}
	if len(digests) != 3 {
		t.Errorf("three different fences have the digests %v", digests)
	}
}
