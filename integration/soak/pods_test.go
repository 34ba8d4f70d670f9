package soak

import (
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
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
	if !s.oneIn(8) {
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
	if a.role != primary && !s.oneIn(3) {
		link.IPv4 = wire.Subnet
	}
	if s.oneIn(3) {
		link.IPv6 = link.IPv4
	}
	for _, ended := range s.those(func(other *attachment) bool { return other == a || other.sitsOn(link) }) {
		s.leave(ended)
	}
	if !slices.Contains(s.attachments, a) {
		s.attachments = append(s.attachments, a)
	}
	if a.netns == nil {
		s.startContainer(a.container)
	}
	s.node.Plug(a.netns, link)
	a.link, a.plugged, a.path, a.result = link, true, a.netns.Path, link.Result(a.netns, "1.1.0")
	a.stage, a.joined, a.unhindered, a.repaired = unsure, s.turn, false, false
	return true
}

func (a *attachment) sitsOn(link wire.Link) bool {
	return a.plugged && a.link.Bridge == link.Bridge && a.link.Host == link.Host
}

func (s *soak) startContainer(c *container) {
	s.names++
	c.netns, c.pathless = wire.NewNetns(s.T, fmt.Sprint("/run/netns/ns", s.names)), false
	c.netns.Sysctl("net.ipv4.conf.all.rp_filter", "0")
	c.netns.Sysctl("net.ipv4.conf.default.rp_filter", "0")
	for i := range containerPorts + longestRange {
		s.prober.Serve(c.netns, c.id, firstContainerPort+i)
	}
}

// leave takes the attachment's link away, if it still has one, and the namespace with the last link.
func (s *soak) leave(a *attachment) {
	if !a.plugged {
		return
	}
	a.plugged = false
	s.node.Unplug(a.link)
	if !slices.ContainsFunc(s.ofContainer(a.id), func(other *attachment) bool { return other.plugged }) {
		a.netns.Close()
		a.netns = nil
	}
}

// takesADD is false once the runtime has no path to give.
func (a *attachment) takesADD() bool { return a.netns == nil || !a.pathless }

func (s *soak) crashPod() {
	if a := oneOf(s, s.those(func(a *attachment) bool { return !a.hasEnded() })); a != nil {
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
	old := oneOf(s, s.those(func(a *attachment) bool { return a.isLive() && a.role == primary }))
	if old == nil {
		return
	}
	if s.broken == "" && s.oneIn(2) {
		s.flipBinaries()
	}
	if s.oneIn(3) {
		s.crash(old)
	} else {
		s.run(s.anyWeather(), s.del(old))
	}
	s.verify()
	successor := s.newPod()
	if s.oneIn(2) {
		successor.ports = old.ports
	}
	if !s.oneIn(3) {
		successor.seeks = old.link.Host
	}
	if c := s.addFirst(successor); c != nil {
		s.run(calm, c)
	}
}

// unmountNetns leaves a container running with no path to its namespace.
func (s *soak) unmountNetns() {
	if a := oneOf(s, s.those((*attachment).isLive)); a != nil {
		s.count("unmount", "the namespace of %s", a.id)
		a.netns.Unmount()
		a.pathless = true
	}
}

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
