package explain

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// checkerWith has the chains as if it had read them, in a table with no name.
func checkerWith(chains map[string][]netfilter.Rule) *Checker {
	c := &Checker{ruleset: &ruleset{chains: map[chain][]rule{}, indexes: map[familyChain]chainIndex{}}}
	for name, rules := range chains {
		of := chain{name: name}
		for i, r := range rules {
			c.chains[of] = append(c.chains[of], rule{chain: of, Detail: netfilter.Detail{Rule: r, Number: i + 1}})
		}
	}
	return c
}

func podAddress(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 88, byte(i >> 8), byte(i)}) }

func TestAPacketIsTriedOnlyOnTheRulesOfItsOwnPod(t *testing.T) {
	var rules []netfilter.Rule
	for i := 1; i <= 1000; i++ {
		for _, match := range []netfilter.Match{
			{Dest: hostport.Only(podAddress(i))},
			{FirstPort: uint16(i), LastPort: uint16(i)},
			{Multiport: [netfilter.MaxMultiport]uint16{uint16(i), uint16(i + 2000)}},
			{In: fmt.Sprint("cali", i)},
			{Out: fmt.Sprint("cali", i)},
		} {
			rules = append(rules, netfilter.Rule{Match: match, Target: netfilter.Accept})
		}
	}
	c := checkerWith(map[string][]netfilter.Rule{"FORWARD": rules})
	request := packet{family: xtables.IPv4, dest: netip.AddrPortFrom(podAddress(7), 7), in: []string{"lan0"}, out: "cali7"}
	if tried := c.fromOutside(chain{name: "FORWARD"}, request); len(tried) != 4 {
		t.Errorf("got %d rules, want the pod's 4", len(tried))
	}
}

func TestAChainThatManyJumpsLeadToIsWalkedOnce(t *testing.T) {
	const depth = 40
	chains := map[string][]netfilter.Rule{fmt.Sprint(depth): {{Target: netfilter.Return}}, netfilter.Return: {{}}}
	for i := range depth {
		jump := netfilter.Rule{Target: fmt.Sprint(i + 1)}
		chains[fmt.Sprint(i)] = []netfilter.Rule{jump, jump}
	}
	met := 0
	for range walk(checkerWith(chains).all, chain{name: "0"}, packet{dest: netip.AddrPortFrom(podAddress(7), 80)}) {
		if met++; met > 2*depth+1 {
			t.Fatalf("met more than the %d rules that there are", 2*depth+1)
		}
	}
}
