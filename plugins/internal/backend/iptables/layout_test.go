package iptables

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

var oddIDs = []hostport.ID{
	{Network: "pods", Container: "4b5e57f6eb2f42b9", Interface: "eth0"},
	{Network: "a", Container: "b", Interface: `e"th\0`},
	{Network: strings.Repeat("n", 300), Container: strings.Repeat("c", 300), Interface: "net1"},
	{Network: "pods", Container: strings.Repeat("c", 300), Interface: "eth0"},
	{Network: strings.Repeat("n", longestNetwork), Container: strings.Repeat("c", longestContainer), Interface: "ééééééé"},
}

func desiredFor(id hostport.ID, mappings hostport.Mappings) hostport.DesiredRules {
	return hostport.Attachment{
		ID: id, Mappings: mappings, Addresses: []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16")}, Options: hostport.Options{SNAT: true},
	}.Desired()[0]
}

func readBack(desired hostport.DesiredRules) (hostport.InstalledRules, []netfilter.Rule) {
	var rules []netfilter.Rule
	podRules(desired, func(rule netfilter.Rule) { rules = append(rules, rule) })
	name := chainNames(desired.ID)[0]
	return readInstalled(ownedChain{name: name, jumps: jumpRules(desired, name)}, rules), rules
}

func TestCommentsFitAndNameTheirOwnerAlone(t *testing.T) {
	for _, id := range oddIDs {
		installed, rules := readBack(desiredFor(id, hostport.Mappings{{Protocol: hostport.TCP, HostPort: 1, ContainerPort: 1}}))
		if len(rules[0].Comment) > longestComment || len(jumpComment(id)) > longestComment {
			t.Errorf("%v has a comment that is too long", id)
		}
		for _, owner := range []hostport.Owner{installed.Owner, ownerInJump(jumpComment(id), chainNames(id)[0])} {
			for _, other := range oddIDs {
				if owner.MayBe(other) != (other == id) {
					t.Errorf("%+v, read from the rules of %v, is wrong about %v", owner, id, other)
				}
			}
		}
	}
}

func TestRulesAreReadAsTheyWereWrittenWhetherOrNotTheyShareMarks(t *testing.T) {
	address := netip.MustParseAddr("192.0.2.1")
	for ports, wantRules := range map[uint16]int{1: 1 + 3*3, 170: 1 + 3*510, 180: 1 + 540 + 2*540/15} {
		var mappings hostport.Mappings
		for port := range ports {
			m := hostport.Mapping{Protocol: hostport.TCP, HostPort: 1 + 2*port, ContainerPort: 80}
			overUDP, specific := m, m
			overUDP.Protocol, specific.HostIP = hostport.UDP, address
			mappings = append(mappings, m, overUDP, specific)
		}
		desired := desiredFor(oddIDs[0], mappings)
		installed, rules := readBack(desired)

		if len(rules) != wantRules {
			t.Errorf("%d ports: got %d rules, want %d", ports, len(rules), wantRules)
		}
		if !reflect.DeepEqual(hostport.Runs(installed.DNATRules), hostport.Runs(desired.DNATRules)) || installed.DNATRules[ports-1].HostIP != address {
			t.Errorf("%d ports: read back %v", ports, hostport.Brief(installed.DNATRules))
		}
	}
}
