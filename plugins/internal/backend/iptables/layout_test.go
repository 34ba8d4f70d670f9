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

func planFor(id hostport.ID, mappings hostport.Mappings) hostport.Plan {
	return hostport.Attachment{
		ID: id, Mappings: mappings, Addresses: []netip.Prefix{netip.MustParsePrefix("10.88.0.2/16")}, Options: hostport.Options{SNAT: true},
	}.Plans()[0]
}

func readBack(plan hostport.Plan) (hostport.Entry, []netfilter.Rule) {
	var rules []netfilter.Rule
	podRules(plan, func(rule netfilter.Rule) { rules = append(rules, rule) })
	name := chainNames(plan.ID)[0]
	return readEntry(ownedChain{name: name, jumps: jumpRules(plan, name)}, rules), rules
}

func TestCommentsFitAndNameTheirOwnerAlone(t *testing.T) {
	for _, id := range oddIDs {
		entry, rules := readBack(planFor(id, hostport.Mappings{{Protocol: hostport.TCP, HostPort: 1, ContainerPort: 1}}))
		if len(rules[0].Comment) > longestComment || len(jumpComment(id)) > longestComment {
			t.Errorf("%v has a comment that is too long", id)
		}
		for _, owner := range []hostport.Owner{entry.Owner, ownerInJump(jumpComment(id), chainNames(id)[0])} {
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
		plan := planFor(oddIDs[0], mappings)
		entry, rules := readBack(plan)

		if len(rules) != wantRules {
			t.Errorf("%d ports: got %d rules, want %d", ports, len(rules), wantRules)
		}
		if !reflect.DeepEqual(hostport.Runs(entry.Forwards), hostport.Runs(plan.Forwards)) || entry.Forwards[ports-1].HostIP != address {
			t.Errorf("%d ports: read back %v", ports, hostport.Brief(entry.Forwards))
		}
	}
}
