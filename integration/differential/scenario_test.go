package differential

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// Ports and addresses are few, so that they are contested and reused.
const (
	networkCount, addressCount = 3, 3
	stepCount                  = 20
	webPort                    = 80
)

var hostPorts = []int{7946, 7947, 7948}

func bridgeOf(network int) wire.Bridge { return wire.Bridge(network + 1) }

// scenario is plain data, so that it can be played again with parts left out.
type scenario struct {
	networks [networkCount]network
	steps    []step
}

func (s scenario) String() string {
	var lines []string
	for _, n := range s.networks {
		lines = append(lines, "    {"+n.members()+"}")
	}
	for i, step := range s.steps {
		lines = append(lines, fmt.Sprintf("%3d %s", i+1, step))
	}
	return strings.Join(lines, "\n")
}

// author writes a scenario. It remembers just enough to pick steps that are possible.
type author struct {
	*rand.Rand
	running, ended []attach
	count          int
}

func oneOf[T any](a *author, items ...T) T { return items[a.IntN(len(items))] }

func (a *author) oneIn(n int) bool { return a.IntN(n) == 0 }

func newScenario(seed int, store testbed.Store) (s scenario) {
	a := &author{Rand: rand.New(rand.NewPCG(uint64(seed), uint64(crc32.ChecksumIEEE([]byte(store)))))}
	for i := range s.networks {
		n := network{name: fmt.Sprint("net", i), cniVersion: oneOf(a, "0.3.1", "0.4.0", "1.0.0", "1.1.0", "1.1.0")}
		for _, group := range keyGroups(store) {
			if a.oneIn(3) {
				n.keys = append(n.keys, oneOf(a, group...))
			}
		}
		s.networks[i] = n
	}
	for len(s.steps) < stepCount {
		if next := a.anyStep(); next != nil {
			s.steps = append(s.steps, next)
		}
	}
	return s
}

// anyStep returns nil if the step that it picked is not possible.
func (a *author) anyStep() step {
	a.count++
	roll := a.IntN(100)
	if len(a.running) == 0 || roll < 28 {
		return a.attach(container{fmt.Sprint("pod", a.count), a.anyPorts()}, oneOf(a, 0, 0, 0, 1))
	}
	some := oneOf(a, a.running...)
	switch {
	case roll < 46:
		return a.attach(some.container, a.IntN(networkCount))
	case roll < 51:
		return addAgain{some.id()}
	case roll < 54:
		return check{some.id()}
	case roll < 70:
		a.end(func(other attach) bool { return other.id() == some.id() })
		return del{some.id(), a.oneIn(8)}
	case roll < 78:
		a.end(func(other attach) bool { return other.name == some.name })
		return crash{some.name}
	case roll < 81 && len(a.ended) > 0:
		return del{oneOf(a, a.ended...).id(), a.oneIn(2)}
	case roll < 84:
		return oneOf[step](a, repair{}, gc{a.IntN(networkCount)})
	}
	port := oneOf(a, hostPorts...)
	if len(some.ports) > 0 && !a.oneIn(4) {
		port = oneOf(a, some.ports...).Host
	}
	return gossip{some.name, port, wire.Probe{Protocol: "udp", To: at(oneOf(a, clientV4, clientV4, clientV6), 6000+a.count)}}
}

// attach returns nil if the address is taken, or the container is on that network.
func (a *author) attach(c container, network int) step {
	next := attach{c, network, wire.Link{Bridge: bridgeOf(network), Host: 2 + a.IntN(addressCount), Name: fmt.Sprint("eth", network)}}
	if slices.ContainsFunc(a.running, next.clashes) {
		return nil
	}
	reach := oneOf(a, wire.Subnet, wire.DefaultRoute)
	if !slices.ContainsFunc(a.running, func(other attach) bool { return other.name == c.name }) && !a.oneIn(4) {
		reach = wire.DefaultRoute
	}
	families := oneOf(a, [][2]wire.Reach{
		{reach, wire.NoAddress}, {reach, wire.NoAddress}, {wire.NoAddress, reach}, {reach, reach}, {reach, reach},
		{wire.DefaultRoute, wire.Subnet}, {wire.Subnet, wire.DefaultRoute},
	}...)
	next.link.IPv4, next.link.IPv6 = families[0], families[1]
	a.running = append(a.running, next)
	return next
}

func (a *author) end(those func(attach) bool) {
	for _, step := range a.running {
		if those(step) {
			a.ended = append(a.ended, step)
		}
	}
	a.running = slices.DeleteFunc(a.running, those)
}

// spellings are the ways to write each protocol.
var spellings = map[string][]string{"tcp": {"tcp", "TCP", "6"}, "udp": {"udp", "UDP", "17"}}

func (a *author) anyPorts() (ports []testbed.Port) {
	for range oneOf(a, 0, 1, 1, 2, 2, 3) {
		host := oneOf(a, hostPorts...)
		port := testbed.Port{Host: host, Container: oneOf(a, host, host, webPort), Protocol: oneOf(a, "tcp", "udp", "udp")}
		if a.oneIn(10) {
			port.Protocol = oneOf(a, spellings[port.Protocol]...)
		}
		if a.oneIn(4) {
			port.HostIP = oneOf(a, "0.0.0.0", "::", localhost.String(), nodeV4.String(), nodeSecondV4.String(), nodeV6.String())
		}
		ports = append(ports, port)
	}
	return ports
}
