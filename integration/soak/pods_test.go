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

// newPod returns the first attachment of a new container. One in eight has no ports.
func (s *soak) newPod() *attachment {
	s.names++
	a := &attachment{role: primary, container: &container{id: fmt.Sprintf("pod%05d", s.names)}}
	if !s.dice.OneIn(8) {
		a.ports = s.anyPorts()
	}
	return a
}

// arrive does the work of the runtime and the interface plugin. It returns false if no address is free.
func (s *soak) arrive(a *attachment) bool {
	link := wire.Link{Bridge: a.bridge, Host: 2 + s.dice.IntN(a.addresses), Name: a.ifName, IPv4: wire.DefaultRoute}
	if a.seeks != 0 {
		link.Host, a.seeks = a.seeks, 0
	}
	for tried := 1; s.first(func(other *attachment) bool { return other.sitsOn(link) && !other.hasEnded() }) != nil; tried++ {
		if link.Host = 2 + (link.Host-1)%a.addresses; tried == a.addresses {
			return false
		}
	}
	if a.role != primary && !s.dice.OneIn(3) {
		link.IPv4 = wire.Subnet
	}
	if s.dice.OneIn(3) {
		link.IPv6 = link.IPv4
	}
	for _, ended := range s.those(func(other *attachment) bool { return other == a || other.sitsOn(link) }) {
		s.leave(ended)
	}
	if !slices.Contains(s.attachments, a) {
		s.attachments = append(s.attachments, a)
	}
	a.link, a.plugged = link, true
	s.host.Plug(a.sim())
	a.stage, a.joined, a.unhindered, a.repaired = unsure, s.turn, false, false
	return true
}

func (a *attachment) sitsOn(link wire.Link) bool {
	return a.plugged && a.link.Bridge == link.Bridge && a.link.Host == link.Host
}

// leave takes the attachment's link away, if it still has one, and the namespace with the last link.
func (s *soak) leave(a *attachment) {
	if !a.plugged {
		return
	}
	a.plugged = false
	s.host.Unplug(a.sim())
	a.pathless = a.pathless && s.host.Netns(a.id) != nil
}

// takesADD is false once the runtime has no path to give.
func (a *attachment) takesADD() bool { return !a.pathless }

func (s *soak) crashPod() {
	if a := sim.OneOf(s.dice, s.those(func(a *attachment) bool { return !a.hasEnded() })...); a != nil {
		s.crash(a)
	}
}

func (s *soak) crash(a *attachment) {
	s.count("crash", "%s", a)
	// A killed DEL may have dropped the record.
	a.stage, a.lingers, a.unannounced, a.recorded = crashed, true, true, a.recorded && a.isLive()
	a.endedAt = s.turn - 1
	s.leave(a)
}

// replacePod ends a pod in a way that may leave its rules, and gives its address or its ports to a new one.
func (s *soak) replacePod() {
	old := sim.OneOf(s.dice, s.those(func(a *attachment) bool { return a.isLive() && a.role == primary })...)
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
	s.verify()
	successor := s.newPod()
	if s.dice.OneIn(2) {
		successor.ports = old.ports
	}
	if !s.dice.OneIn(3) {
		successor.seeks = old.link.Host
	}
	if c := s.addFirst(successor); c != nil {
		s.run(calm, c)
	}
}

// unmountNetns leaves a container running with no path to its namespace.
func (s *soak) unmountNetns() {
	if a := sim.OneOf(s.dice, s.those((*attachment).isLive)...); a != nil {
		s.count("unmount", "the namespace of %s", a.id)
		s.host.Netns(a.id).Unmount()
		a.pathless = true
	}
}

func (s *soak) anyPorts() (ports []testbed.Port) {
	for range 1 + s.dice.IntN(3) {
		port := testbed.Map(firstHostPort+s.dice.IntN(hostPorts), firstContainerPort+s.dice.IntN(containerPorts))
		if s.dice.OneIn(4) {
			port = port.UDP()
		}
		if s.dice.OneIn(6) {
			port = port.On(sim.OneOf(s.dice, testbed.NodeV4, testbed.NodeSecondV4))
		}
		for range (sim.Urn[int]{}).With(9, 1).With(1, 3).With(1, longestRange).Pick(s.dice) {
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
