package soak

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// role is which of its container's attachments one is. Each role has a bridge
// of its own, so a rule's container and address tell whose it is.
type role struct {
	network, ifName string
	bridge          wire.Bridge
	// addresses are few, so that they are reused.
	addresses int
}

var (
	primary       = role{testbed.Network, "eth0", 1, 8}
	secondLink    = role{testbed.Network, "net1", 2, 2}
	secondNetwork = role{"storage", "net2", 3, 3}
)

func (r role) subnetHas(address netip.Addr) bool {
	return slices.ContainsFunc(r.bridge.Addresses(0), func(subnet netip.Prefix) bool { return subnet.Contains(address) })
}

func networkNamed(name string) sim.Network { return sim.Network{Name: name, Version: "1.1.0"} }

// stage is how far an attachment has come, as its runtime sees it.
type stage string

const (
	// live had its ADD succeed.
	live stage = "live"
	// unsure had a call killed or a repeated ADD fail, so the runtime owes it a DEL.
	unsure stage = "unsure"
	// ended had a DEL or a first ADD that failed, or lost its interface.
	ended stage = "ended"
)

type container struct {
	name string
	age  sim.Age
	// started is the turn of its first ADD.
	started int
	// byStock is true if stock added it.
	byStock bool
	// pathless is true if the namespace's path was unmounted under the running container.
	pathless bool
	// twoLinks is true once it has had two interfaces on one network.
	twoLinks bool
}

type attachment struct {
	// Attachment has the ports of the last request.
	sim.Attachment
	role
	*container
	stage stage
	// plugged is true while the interface exists. It may outlast the DEL.
	plugged bool
	// joined is the turn in which it was plugged in, and added that of the last ADD of ours that succeeded since.
	joined, added int
	// versions has each set of ports that the node may take to be the attachment's; nil stands
	// for none. A live attachment has one. A killed call may or may not have counted, and adds its own.
	versions [][]testbed.Port
	// recorded is true if the record of a successful ADD is whole.
	recorded bool

	// flushed is true from a firewall's reload until its rules are seen again.
	flushed bool
	// unranked is true while its rules may be out of place, until an ADD of ours or a repair: stock has
	// appended them, a saved ruleset was loaded, or it was busy when another call would have moved them.
	unranked bool
}

func newAttachment(r role, c *container, ports []testbed.Port) *attachment {
	return &attachment{
		Attachment: sim.Attachment{Container: c.name, Network: networkNamed(r.network), Ports: ports},
		role:       r, container: c, stage: ended,
	}
}

func (a *attachment) isLive() bool { return a.stage == live }

func (a *attachment) runs() bool { return a.stage != ended }

func (a *attachment) hasEnded() bool { return a.stage == ended }

func (a *attachment) claim() sim.Claim {
	return sim.Claim{Attachment: a.Attachment, Age: a.age, Joined: a.joined}
}

// file is the attachment's in one of the data folder's folders.
func (a *attachment) file(folder string) string {
	return fmt.Sprintf("%s/%s/%s,%s,%s.json", testbed.DataDir, folder, a.network, a.ContainerID(), a.ifName)
}

// rule is one port that the kernel forwards to one address, in whichever store.
type rule struct {
	container string
	to        netip.Addr
	port      testbed.Port
}

func (r rule) String() string {
	return fmt.Sprintf("%s's rule%s at %s", r.container, brief([]testbed.Port{r.port}), r.to)
}

func (r rule) covers(probe wire.Probe) bool {
	return r.to.Is4() == probe.To.Addr().Is4() && sim.Covers(r.port, probe)
}

func (r rule) target() netip.AddrPort { return netip.AddrPortFrom(r.to, uint16(r.port.Container)) }

// owns is also true of a rule for an address that the attachment had before.
func (a *attachment) owns(r rule) bool { return r.container == a.name && a.subnetHas(r.to) }

// rulesFor returns the rules for the versions of its ports. Every hostIP here is IPv4.
func (a *attachment) rulesFor(versions ...[]testbed.Port) (rules []rule) {
	for _, address := range a.Link.Addresses() {
		for _, port := range slices.Concat(versions...) {
			if port.HostIP == "" || address.Addr().Is4() {
				rules = append(rules, rule{a.name, address.Addr(), port})
			}
		}
	}
	return rules
}

// staleRule is one that no attachment wants any more, and that no call has had the chance to remove.
type staleRule struct {
	// since is the last turn in which it was wanted, or that in which a saved ruleset brought it back.
	since int
	// age is the latest that its place among the other rules may stand for.
	age int
	// onFile is true if a record or a pending teardown tells the node that it is stale.
	onFile bool
	// fenced is true once a call has had the time to make it harmless.
	fenced bool
}

// model is what the runtime knows.
type model struct {
	// attachments has all since the last sweep, which forgets those that have ended.
	attachments []*attachment
	stale       map[rule]*staleRule
	// turn counts the changes. Calls that run at once have the same.
	turn  int
	names int
}

func (m *model) those(wanted func(*attachment) bool) []*attachment {
	return slices.DeleteFunc(slices.Clone(m.attachments), func(a *attachment) bool { return !wanted(a) })
}

// first returns nil if there is none.
func (m *model) first(wanted func(*attachment) bool) *attachment {
	if i := slices.IndexFunc(m.attachments, wanted); i >= 0 {
		return m.attachments[i]
	}
	return nil
}

func (m *model) ofContainer(name string) []*attachment {
	return m.those(func(a *attachment) bool { return a.name == name })
}

// resident returns nil if no interface has the address.
func (m *model) resident(address netip.Addr) *attachment {
	return m.first(func(a *attachment) bool { return a.plugged && a.Has(address) })
}

// adding notes that an ADD is to come.
func (m *model) adding(a *attachment) {
	if len(m.siblingsOf(a)) == 0 && a.joined == m.turn {
		a.age, a.started = sim.At(m.turn), m.turn
	}
	a.stage, a.versions = unsure, append(a.versions, a.Ports)
}

func (m *model) siblingsOf(a *attachment) []*attachment {
	return m.those(func(b *attachment) bool { return b != a && b.container == a.container && b.runs() })
}

// ageAfterAdd returns the container's, should the ADD that is starting succeed.
func (m *model) ageAfterAdd(a *attachment) sim.Age {
	siblings, isRepeated := m.siblingsOf(a), a.joined != m.turn
	switch {
	case len(siblings) == 0, isRepeated && a.recorded:
		return sim.At(m.turn)
	case !isRepeated && slices.ContainsFunc(siblings, func(b *attachment) bool { return b.recorded }):
		return a.age
	}
	// With no record, the node cannot tell a repeated ADD from a join, or how old the container is.
	return sim.Age{Earliest: a.age.Earliest, Latest: m.turn}
}

// retire makes the attachment's rules stale, and gives it other versions.
func (m *model) retire(a *attachment, stale staleRule, versions ...[]testbed.Port) {
	for _, r := range a.rulesFor(a.versions...) {
		m.stale[r] = new(stale)
	}
	a.versions = versions
	for _, r := range a.rulesFor(versions...) {
		delete(m.stale, r)
	}
}

// end follows a DEL or the loss of the interface.
func (m *model) end(a *attachment, onFile bool) {
	m.retire(a, staleRule{since: m.turn, age: a.age.Latest, onFile: onFile})
	a.stage, a.recorded = ended, false
}

// mustBeGone takes the excuse from stale rules.
func (m *model) mustBeGone(those func(rule, *staleRule) bool) {
	for r, stale := range m.stale {
		if those(r, stale) {
			delete(m.stale, r)
		}
	}
}

func (m *model) describe() string {
	var lines []string
	for _, a := range m.those(func(a *attachment) bool { return a.runs() || a.plugged }) {
		line := fmt.Sprintf("%s is %s at %v: age %v, joined %d, recorded %v, unranked %v",
			a, a.stage, a.Link.Addresses(), a.age, a.joined, a.recorded, a.unranked)
		for _, ports := range a.versions {
			line += " [" + brief(ports) + " ]"
		}
		lines = append(lines, line)
	}
	for r, stale := range m.stale {
		lines = append(lines, fmt.Sprintf("stale: %s %+v", r, *stale))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}
