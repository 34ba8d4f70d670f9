package soak

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// Host ports are few, so that pods contest them.
const (
	firstHostPort, hostPorts           = 8000, 16
	firstContainerPort, containerPorts = 100, 4
	longestRange                       = 20 // more than one jump holds
)

// role is which of its container's attachments one is. Each role has addresses
// of its own, so a rule's container and address tell whose it is.
type role struct{ network, link string }

var (
	primary       = role{testbed.Network, "eth0"}
	secondLink    = role{testbed.Network, "net1"}
	secondNetwork = role{"storage", "net2"}
)

// seat is an address with servers behind it. Pods take turns on the seats, which
// reuses addresses and spares each pod the cost of a namespace and a link.
type seat struct {
	*testbed.Pod
	role role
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
	// crashed lost its namespace, and gets no DEL.
	crashed stage = "crashed"
)

type attachment struct {
	role
	pod   testbed.Pod
	seat  *seat
	ports []testbed.Port
	dual  bool
	stage stage
	// turn orders the ADDs. Those that ran together have the same.
	turn int
	// byStock is true while the rules may be stock's.
	byStock bool
	// recorded is true if the last ADD's record is whole.
	recorded bool

	// The rest say what the kernel may differ in, each until something has had to mend it.

	// lingers is true while the rules of an attachment that has ended may be there.
	lingers bool
	// flushed is true from a firewall reload until the rules are back.
	flushed bool
	// unranked is true while repair may not have put the rules in their order.
	unranked bool
	// strays is true while earlier rules may be left in another store.
	strays bool
}

func (a *attachment) String() string { return a.pod.ID + "/" + a.link }

func (a *attachment) isLive() bool { return a.stage == live }

func (a *attachment) hasEnded() bool { return a.stage == deleted || a.stage == crashed }

func (a *attachment) contests(b *attachment) bool {
	return slices.ContainsFunc(a.ports, func(p testbed.Port) bool {
		return slices.ContainsFunc(b.ports, func(q testbed.Port) bool { return contest(p, q) })
	})
}

// request is what a runtime sends in ADD, CHECK and a full DEL.
func (a *attachment) request() []testbed.Option {
	options := a.name()
	for _, port := range a.ports {
		options = append(options, port)
	}
	ips := fmt.Sprintf(`{"interface": 0, "address": "%s/16"}`, a.pod.IPv4)
	if a.dual {
		ips += fmt.Sprintf(`, {"interface": 0, "address": "%s/64"}`, a.pod.IPv6)
	}
	return append(options, testbed.Config(fmt.Sprintf(`"prevResult": {"cniVersion": "1.1.0", "interfaces": [{"name": %q, "sandbox": %q}], "ips": [%s]}`,
		a.link, a.pod.Netns, ips)))
}

func (a *attachment) name() []testbed.Option {
	return []testbed.Option{testbed.Config(fmt.Sprintf(`"name": %q`, a.network)), testbed.Env("CNI_IFNAME", a.link)}
}

// file is the attachment's in one of the data folder's folders.
func (a *attachment) file(folder string) string {
	return fmt.Sprintf("%s/%s/%s,%s,%s.json", testbed.DataDir, folder, a.network, a.pod.ID, a.link)
}

// wanted returns the ports that each of the attachment's addresses must get.
func (a *attachment) wanted() map[netip.Addr][]testbed.Port {
	wanted := map[netip.Addr][]testbed.Port{netip.MustParseAddr(a.pod.IPv4): a.ports}
	if everywhere := slices.DeleteFunc(slices.Clone(a.ports), func(p testbed.Port) bool { return p.HostIP != "" }); a.dual && len(everywhere) > 0 {
		wanted[netip.MustParseAddr(a.pod.IPv6)] = everywhere
	}
	return wanted
}

// model is what the runtime knows.
type model struct {
	seats []*seat
	// attachments has all since the last sweep, which forgets those that have ended.
	attachments []*attachment
	turn, names int
	// halfRepaired is true if a repair since the last reload may have left work.
	halfRepaired bool
}

func newModel(n *testbed.Node) (m model) {
	var ports []int
	for i := range containerPorts + longestRange {
		ports = append(ports, firstContainerPort+i)
	}
	for i, role := range append(slices.Repeat([]role{primary}, 8), secondLink, secondLink, secondNetwork, secondNetwork) {
		m.seats = append(m.seats, &seat{n.Pod(fmt.Sprint("seat", i), ports...), role})
	}
	return m
}

func (m *model) those(wanted func(*attachment) bool) []*attachment {
	return slices.DeleteFunc(slices.Clone(m.attachments), func(a *attachment) bool { return !wanted(a) })
}

func (m *model) ofContainer(id string) []*attachment {
	return m.those(func(a *attachment) bool { return a.pod.ID == id })
}

// seatAt returns nil for an address that is no seat's.
func (m *model) seatAt(address netip.Addr) *seat {
	for _, seat := range m.seats {
		if text := address.String(); text == seat.IPv4 || text == seat.IPv6 {
			return seat
		}
	}
	return nil
}

// owner returns nil if the rule is not, or cannot be told to be, a known attachment's.
func (m *model) owner(trace testbed.ListedTrace) *attachment {
	seat := m.seatAt(trace.Address)
	for _, a := range m.ofContainer(trace.Container) {
		if seat != nil && seat.role == a.role {
			return a
		}
	}
	return nil
}

// arrive gives the attachment a namespace and a free address, if there is one.
func (s *soak) arrive(a *attachment) bool {
	seat := oneOf(s, slices.DeleteFunc(slices.Clone(s.seats), func(seat *seat) bool {
		return seat.role != a.role || slices.ContainsFunc(s.attachments, func(other *attachment) bool { return other.seat == seat && !other.hasEnded() })
	}))
	if seat == nil {
		return false
	}
	s.names++
	if a.pod.ID == "" {
		a.pod.ID = fmt.Sprintf("pod%05d", s.names)
	}
	if a.seat == nil {
		s.attachments = append(s.attachments, a)
	}
	a.leave()
	a.seat, a.stage = seat, unsure
	a.pod.Netns, a.pod.IPv4, a.pod.IPv6 = fmt.Sprint("/run/netns/ns", s.names), seat.IPv4, seat.IPv6
	s.Must(os.Symlink(seat.Netns, a.pod.Netns))
	a.ports, a.dual = s.anyPorts(), s.oneIn(3)
	return true
}

// leave takes the attachment's namespace away, if it still has one.
func (a *attachment) leave() { _ = os.Remove(a.pod.Netns) }

func (s *soak) anyPorts() (ports []testbed.Port) {
	for range 1 + s.dice.IntN(3) {
		port := testbed.Map(firstHostPort+s.dice.IntN(hostPorts), firstContainerPort+s.dice.IntN(containerPorts))
		if s.oneIn(4) {
			port = port.UDP()
		}
		if s.oneIn(6) {
			port = port.On(oneOf(s, []string{testbed.NodeV4, testbed.NodeSecondV4}))
		}
		for range pick(s, []choice[int]{{9, 1}, {1, 3}, {1, longestRange}}) {
			if !slices.ContainsFunc(ports, func(p testbed.Port) bool { return p.Host == port.Host && p.Protocol == port.Protocol }) {
				ports = append(ports, port)
			}
			port.Host, port.Container = port.Host+1, port.Container+1
		}
	}
	return ports
}

// brief writes ports with each range as its first port and a plus.
func brief(ports []testbed.Port) (text string) {
	for i, p := range ports {
		if i > 0 && p.Host == ports[i-1].Host+1 && p.Container == ports[i-1].Container+1 {
			text += "+"
		} else {
			text += fmt.Sprintf(" %s:%d/%s>%d", p.HostIP, p.Host, p.Protocol, p.Container)
		}
	}
	return text
}
