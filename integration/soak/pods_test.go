package soak

import (
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// Host ports are few, so that pods contest them.
const (
	firstHostPort, hostPorts           = 8000, 16
	firstContainerPort, containerPorts = 100, 4
	longestRange                       = 20 // more than one jump holds
)

func portRange(first, count int) (ports []int) {
	for i := range count {
		ports = append(ports, first+i)
	}
	return ports
}

// newPod returns the first attachment of a new container. One in eight has no ports.
func (s *soak) newPod() *attachment {
	s.names++
	a := newAttachment(primary, &container{name: fmt.Sprint("pod", s.names)}, nil)
	if !s.dice.OneIn(8) {
		a.Ports = s.anyPorts()
	}
	return a
}

// anyHost is a host number on the attachment's bridge.
func (s *soak) anyHost(a *attachment) int { return 2 + s.dice.IntN(a.addresses) }

// arrive does the work of the runtime and the interface plugin. It takes the first
// free host number from the given one on, and returns false if there is none.
func (s *soak) arrive(a *attachment, host int) bool {
	link := wire.Link{Bridge: a.bridge, Host: host, Name: a.ifName, IPv4: wire.DefaultRoute}
	holdsAddress := func(other *attachment) bool {
		return other.plugged && other.bridge == link.Bridge && other.Link.Host == link.Host
	}
	for tried := 1; slices.ContainsFunc(s.those(holdsAddress), (*attachment).runs); tried++ {
		if tried == a.addresses {
			return false
		}
		link.Host = 2 + (link.Host-1)%a.addresses
	}
	if a.role != primary && !s.dice.OneIn(3) {
		link.IPv4 = wire.Subnet
	}
	// Stock asks `ip6tables-legacy -C`, which in 1.8.9 ignores ports, and so writes only the first.
	losesIPv6Ports := a.byStock && s.Store == testbed.Legacy
	if s.dice.OneIn(3) && !losesIPv6Ports {
		link.IPv6 = link.IPv4
	}
	s.leave(a)
	if last := s.first(holdsAddress); last != nil {
		s.leave(last)
	}
	if !slices.Contains(s.attachments, a) {
		s.attachments = append(s.attachments, a)
	}
	a.Link, a.plugged, a.joined, a.added = link, true, s.turn, 0
	a.versions, a.flushed, a.unranked = [][]testbed.Port{nil}, false, false
	s.host.Plug(a.Attachment)
	return true
}

// leave takes the attachment's interface away, if it still has one, and the namespace with the last one.
func (s *soak) leave(a *attachment) {
	if !a.plugged {
		return
	}
	a.plugged = false
	s.host.Unplug(a.Attachment)
	a.pathless = a.pathless && s.host.Netns(a.name) != nil
}

// takesADD is false once the runtime has no path to give.
func (a *attachment) takesADD() bool { return !a.pathless }

// anyOf returns nil if there is none.
func (s *soak) anyOf(wanted func(*attachment) bool) *attachment {
	return sim.OneOf(s.dice, s.those(wanted)...)
}

func (s *soak) crashPod() {
	if a := s.anyOf((*attachment).runs); a != nil {
		s.crash(a)
	}
}

// crash takes the interface away with no DEL. The file in libcni's cache stays.
func (s *soak) crash(a *attachment) {
	s.count("crash", "%s", a)
	s.end(a, a.isLive() && a.recorded)
	s.leave(a)
	s.endTurn()
}

// replacePod ends a pod in a way that may leave its rules, and gives its address or its ports to a new one.
func (s *soak) replacePod() {
	old := s.anyOf(func(a *attachment) bool { return a.isLive() && a.role == primary })
	if old == nil {
		return
	}
	if s.broken == "" && s.dice.OneIn(2) {
		s.flipBinaries()
	}
	if s.dice.OneIn(3) {
		s.crash(old)
	} else {
		s.run(s.anyWeather(), s.del(old))
	}
	successor, host := s.newPod(), old.Link.Host
	if s.dice.OneIn(2) {
		successor.Ports = old.Ports
	}
	if s.dice.OneIn(3) {
		host = s.anyHost(successor)
	}
	if s.arrive(successor, host) {
		s.run(calm, s.add(successor))
	}
}

// unmountNetns leaves a container running with no path to its namespace.
func (s *soak) unmountNetns() {
	if a := s.anyOf((*attachment).isLive); a != nil {
		s.count("unmount", "the namespace of %s", a.name)
		s.host.Netns(a.name).Unmount()
		a.pathless = true
	}
}

func (s *soak) anyPorts() (ports []testbed.Port) {
	lengths := sim.Urn[int]{}.With(9, 1).With(1, 3).With(1, longestRange)
	for range 1 + s.dice.IntN(3) {
		port := testbed.Map(firstHostPort+s.dice.IntN(hostPorts), firstContainerPort+s.dice.IntN(containerPorts))
		if s.dice.OneIn(4) {
			port = port.UDP()
		}
		if s.dice.OneIn(6) {
			port = port.On(sim.OneOf(s.dice, testbed.NodeV4, testbed.NodeSecondV4))
		}
		isSameHostPort := func(p testbed.Port) bool { return p.Host == port.Host && p.Protocol == port.Protocol }
		for range lengths.Pick(s.dice) {
			if !slices.ContainsFunc(ports, isSameHostPort) {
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
