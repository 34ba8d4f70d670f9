package differential

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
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

func networkOf(a sim.Attachment) int { return int(a.Link.Bridge) - 1 }

// scenario is plain data, so that it can be played again with parts left out.
type scenario struct {
	networks [networkCount]network
	steps    []step
}

func (s scenario) String() string {
	var lines []string
	for _, n := range s.networks {
		lines = append(lines, "    {"+n.request().Members()+"}")
	}
	for i, step := range s.steps {
		lines = append(lines, fmt.Sprintf("%3d %s", i+1, step))
	}
	return strings.Join(lines, "\n")
}

// author writes a scenario. It remembers just enough to pick steps that are possible.
type author struct {
	sim.Dice
	running, ended []attach
	count          int
}

func newScenario(seed int, store testbed.Store) (s scenario) {
	a := &author{Dice: sim.NewDice(seed, uint64(crc32.ChecksumIEEE([]byte(store))))}
	for i := range s.networks {
		n := network{name: fmt.Sprint("net", i), cniVersion: sim.OneOf(a.Dice, "0.3.1", "0.4.0", "1.0.0", "1.1.0", "1.1.0")}
		for _, group := range keyGroups(store) {
			if a.OneIn(3) {
				n.keys = append(n.keys, sim.OneOf(a.Dice, group...))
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
		return a.attach(fmt.Sprint("pod", a.count), a.anyPorts(), sim.OneOf(a.Dice, 0, 0, 0, 1))
	}
	some := sim.OneOf(a.Dice, a.running...)
	switch {
	case roll < 46:
		return a.attach(some.Container, some.Ports, a.IntN(networkCount))
	case roll < 51:
		return addAgain{idOf(some.Attachment)}
	case roll < 54:
		return check{idOf(some.Attachment)}
	case roll < 70:
		a.end(func(other attach) bool { return idOf(other.Attachment) == idOf(some.Attachment) })
		return del{idOf(some.Attachment), a.OneIn(8)}
	case roll < 78:
		a.end(func(other attach) bool { return other.Container == some.Container })
		return crash{some.Container}
	case roll < 81 && len(a.ended) > 0:
		return del{idOf(sim.OneOf(a.Dice, a.ended...).Attachment), a.OneIn(2)}
	case roll < 84:
		return sim.OneOf[step](a.Dice, repair{}, gc{a.IntN(networkCount)})
	}
	port := sim.OneOf(a.Dice, hostPorts...)
	if len(some.Ports) > 0 && !a.OneIn(4) {
		port = sim.OneOf(a.Dice, some.Ports...).Host
	}
	return gossip{some.Container, port, wire.Probe{Protocol: "udp", To: at(sim.OneOf(a.Dice, clientV4, clientV4, clientV6), 6000+a.count)}}
}

// attach returns nil if the address is taken, or the container is on that network.
func (a *author) attach(container string, ports []testbed.Port, network int) step {
	link := wire.Link{Bridge: bridgeOf(network), Host: 2 + a.IntN(addressCount), Name: fmt.Sprint("eth", network)}
	next := attach{sim.Attachment{Container: container, Link: link, Ports: ports}}
	if slices.ContainsFunc(a.running, func(other attach) bool { return clash(next.Attachment, other.Attachment) }) {
		return nil
	}
	reach := sim.OneOf(a.Dice, wire.Subnet, wire.DefaultRoute)
	if !slices.ContainsFunc(a.running, func(other attach) bool { return other.Container == container }) && !a.OneIn(4) {
		reach = wire.DefaultRoute
	}
	families := sim.OneOf(a.Dice, [][2]wire.Reach{
		{reach, wire.NoAddress}, {reach, wire.NoAddress}, {wire.NoAddress, reach}, {reach, reach}, {reach, reach},
		{wire.DefaultRoute, wire.Subnet}, {wire.Subnet, wire.DefaultRoute},
	}...)
	next.Link.IPv4, next.Link.IPv6 = families[0], families[1]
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

func (a *author) anyPorts() (ports []testbed.Port) {
	for range sim.OneOf(a.Dice, 0, 1, 1, 2, 2, 3) {
		host := sim.OneOf(a.Dice, hostPorts...)
		port := testbed.Port{Host: host, Container: sim.OneOf(a.Dice, host, host, webPort), Protocol: sim.OneOf(a.Dice, "tcp", "udp", "udp")}
		if a.OneIn(10) {
			port.Protocol = sim.OneOf(a.Dice, sim.Spellings[port.Protocol]...)
		}
		if a.OneIn(4) {
			port.HostIP = sim.OneOf(a.Dice, "0.0.0.0", "::", localhost.String(), nodeV4.String(), nodeSecondV4.String(), nodeV6.String())
		}
		ports = append(ports, port)
	}
	return ports
}
