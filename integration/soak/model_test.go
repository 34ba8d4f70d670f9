package soak

import (
	"fmt"
	"net/netip"
	"slices"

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

func (r role) has(address netip.Addr) bool {
	return slices.ContainsFunc(r.bridge.Addresses(0), func(subnet netip.Prefix) bool { return subnet.Contains(address) })
}

// stage is how far an attachment has come, as its runtime sees it.
type stage string

const (
	// live had its ADD succeed.
	live stage = "live"
	// unsure had a call killed or a repeated ADD fail, so the runtime owes it a DEL.
	unsure stage = "unsure"
	// deleted had a DEL, or a first ADD that failed.
	deleted stage = "deleted"
	// crashed lost its interface, and gets no DEL.
	crashed stage = "crashed"
)

type container struct {
	id string
	// pathless is true if the namespace's path was unmounted under the running container.
	pathless bool
	// twoLinks is true once it has had two interfaces on one network.
	twoLinks bool
	// lastTurn is that of the last ADD of any of its attachments.
	lastTurn int
	// muddled is true once the node may have lost track of which of its attachments came first.
	muddled bool
	// moved is true once an ADD may have brought its other attachments' rules to another store.
	moved bool
	// stuckBehind are older pods that stood ahead of a newer one which those rules could not pass.
	stuckBehind []string
}

type attachment struct {
	role
	*container
	link wire.Link
	// seeks is the host number that it takes if that is free; zero for any.
	seeks int
	// plugged is true while the link exists. It may outlast the DEL.
	plugged bool
	ports   []testbed.Port
	stage   stage
	// turn orders the ADDs, and joined is that of the first. Those that ran together have the same.
	turn, joined int
	// endedAt is the turn of its crash or its last DEL.
	endedAt int
	// rank is turn, unless it shared a port with an earlier attachment of its container, whose age it then has.
	rank int
	// byStock is true while the rules may be stock's.
	byStock bool
	// recorded is true if the last ADD's record is whole.
	recorded bool
	// unhindered is true if an ADD at this address had no reason to pass over any work.
	unhindered bool
	// repaired is true if repair has seen its record since it arrived, and since the last reload.
	repaired bool

	// The rest say what the kernel may differ in, each until something has had to mend it.

	// lingers is true while the rules of an attachment that has ended may be there.
	lingers bool
	// flushed is true from a firewall reload until the rules are back.
	flushed bool
	// unranked is true while repair may not have put the rules in their order.
	unranked bool
	// doubled is true if a repair may have stopped, in nft mode, between adding its new jumps and removing the old.
	doubled bool
	// strays is true while earlier rules may be left.
	strays bool
	// unannounced is true while it may have left rules that no DEL has named.
	unannounced bool
	// revenant is true while it may have rules that a saved ruleset brought back.
	revenant bool
	// disguised is true if repair found such rules leading to a pod with no record. Without
	// libcni's cache, which the soak does not keep, they look like that pod's own.
	disguised bool
}

func (a *attachment) String() string { return a.id + "/" + a.ifName }

func (a *attachment) isLive() bool { return a.stage == live }

func (a *attachment) hasEnded() bool { return a.stage == deleted || a.stage == crashed }

// provablyGone reports whether the node itself can tell that the attachment has ended.
func (a *attachment) provablyGone() bool {
	return !a.revenant && (a.stage == deleted && !a.unannounced || a.stage == crashed && a.recorded)
}

func (a *attachment) isAt(address netip.Addr) bool {
	return a.plugged && a.sim().Has(address)
}

func contest(a, b testbed.Port) bool {
	return a.Host == b.Host && a.Protocol == b.Protocol && (a.HostIP == "" || b.HostIP == "" || a.HostIP == b.HostIP)
}

func (a *attachment) contests(b *attachment) bool {
	return slices.ContainsFunc(a.ports, func(p testbed.Port) bool {
		return slices.ContainsFunc(b.ports, func(q testbed.Port) bool { return contest(p, q) })
	})
}

// outranks reports whether the live attachment has the better right to a port that both map.
// Between pods the newer has. Within a container the earlier attachment has, unless the later
// one has the default route.
func (a *attachment) outranks(b *attachment, family netip.Addr) bool {
	switch {
	case b.disguised && (b.revenant || b.hasEnded()): // a DEL that cannot remove them leaves them in their place
		return false
	case a.container != b.container:
		return a.rank > b.lastTurn
	case b.provablyGone() && a.unhindered && a.joined > b.endedAt:
		return true
	case a.muddled || !b.isLive() || b.unranked || b.strays:
		return false
	case a.joined > b.joined:
		return a.link.Reach(family) == wire.DefaultRoute
	}
	return a.joined < b.joined && b.link.Reach(family) != wire.DefaultRoute
}

// sim is the attachment as the harness takes it.
func (a *attachment) sim() sim.Attachment {
	return sim.Attachment{Container: a.id, Network: networkNamed(a.network), Link: a.link, Ports: a.ports}
}

func networkNamed(name string) sim.Network { return sim.Network{Name: name, Version: "1.1.0"} }

// file is the attachment's in one of the data folder's folders.
func (a *attachment) file(folder string) string {
	return fmt.Sprintf("%s/%s/%s,%s,%s.json", testbed.DataDir, folder, a.network, a.sim().ContainerID(), a.ifName)
}

// wanted returns the ports that each of the attachment's addresses must get.
func (a *attachment) wanted() map[netip.Addr][]testbed.Port {
	wanted := map[netip.Addr][]testbed.Port{}
	for _, p := range a.link.Addresses() {
		for _, port := range a.ports {
			if port.HostIP == "" || p.Addr().Is4() {
				wanted[p.Addr()] = append(wanted[p.Addr()], port)
			}
		}
	}
	return wanted
}

// model is what the runtime knows.
type model struct {
	// attachments has all since the last sweep, which forgets those that have ended.
	attachments []*attachment
	// turn counts the steps that may have changed a rule.
	turn  int
	names int
	// halfRepaired is true if a repair since the last reload may have left work.
	halfRepaired bool
	// hasTwoStores is true if ADD falls back from one store to another.
	hasTwoStores bool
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

func (m *model) ofContainer(id string) []*attachment {
	return m.those(func(a *attachment) bool { return a.id == id })
}

// owner returns nil if the rule is not, or cannot be told to be, a known attachment's.
func (m *model) owner(trace testbed.ListedTrace) *attachment {
	return m.first(func(a *attachment) bool { return a.id == trace.Container && a.has(trace.Address) })
}

// resident returns nil if nobody has the address.
func (m *model) resident(address netip.Addr) *attachment {
	return m.first(func(a *attachment) bool { return a.isAt(address) })
}

// adding notes that an ADD of the attachment starts.
func (m *model) adding(a *attachment) {
	a.stage, a.recorded = unsure, false
	a.turn, a.rank, a.lastTurn = m.turn, m.turn, m.turn
	for _, sibling := range m.ofContainer(a.id) {
		a.moved = a.moved || sibling != a && m.hasTwoStores
		switch {
		case sibling == a || sibling.hasEnded() && !sibling.lingers:
		case sibling.strays || sibling.unranked || !sibling.isLive():
			a.rank = 0 // the sibling's rules may be of any age, and for any port
		case a.contests(sibling) && !slices.Equal(a.ports, sibling.ports):
			a.rank = 0 // its other ports go behind the sibling too, wherever that stands
		case a.contests(sibling):
			a.rank = min(a.rank, sibling.rank)
		}
	}
}
