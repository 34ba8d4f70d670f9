package explain

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Pod is the inside of a pod's network namespace. A nil Pod is one that cannot be entered.
type Pod struct {
	path  string
	netns ns.NetNS
	network
	sockets map[hostport.Protocol][]Socket
}

// OpenPod enters the namespace at a path, here or on the host. The Pod must be closed.
func (c *Checker) OpenPod(path string) *Pod {
	for _, place := range slices.Compact([]mountns.Namespace{mountns.Here(), c.node.Host}) {
		p := &Pod{path: path, sockets: map[hostport.Protocol][]Socket{}}
		if path == "" || place.Do(func() (err error) { p.netns, err = ns.GetNS(path); return err }) != nil {
			continue
		}
		if p.do(func() (err error) { p.network, err = readNetwork(); return err }) == nil {
			return p
		}
		p.Close()
	}
	return nil
}

// findPod searches for the namespace of a pod that has no record, by its address.
func (c *Checker) findPod(ip netip.Addr) *Pod {
	var paths []string
	_ = c.node.Host.Do(func() error { // a host that cannot be entered has none to show
		for _, pattern := range []string{"/run/netns/*", "/run/docker/netns/*", "/proc/[0-9]*/ns/net"} {
			found, _ := filepath.Glob(pattern)
			paths = append(paths, found...)
		}
		return nil
	})
	own, _ := os.Readlink("/proc/self/ns/net")
	seen := map[string]bool{own: true}
	for _, path := range paths {
		if id, err := os.Readlink(path); err == nil && strings.HasPrefix(id, "net:") {
			if seen[id] {
				continue
			}
			seen[id] = true
		}
		p := c.OpenPod(path)
		if p.Has(ip) {
			return p
		}
		p.Close()
	}
	return nil
}

// Close releases the namespace.
func (p *Pod) Close() {
	if p != nil {
		p.netns.Close()
	}
}

// Has reports whether the pod is seen to have an address.
func (p *Pod) Has(ip netip.Addr) bool { return p != nil && p.holder(ip) != nil }

// Lost reports whether the pod is seen to lack an address for good, and not just while a link is down.
func (p *Pod) Lost(ip netip.Addr) bool { return p != nil && p.linkOf(ip) == nil }

func (p *Pod) do(f func() error) error { return p.netns.Do(func(ns.NetNS) error { return f() }) }

// command makes a command run in the pod's network namespace.
func (p *Pod) command(words string) string { return "nsenter --net=" + shellWord(p.path) + " " + words }

func (p *Pod) listeners(protocol hostport.Protocol) (sockets []Socket, err error) {
	sockets, known := p.sockets[protocol]
	if !known {
		if err = p.do(func() (err error) { sockets, err = listSockets(protocol); return err }); err == nil {
			p.sockets[protocol] = sockets
		}
	}
	return sockets, err
}

// listener returns the socket that takes a mapping's packets.
func (p *Pod) listener(m Mapping) (socket Socket, found bool, err error) {
	sockets, err := p.listeners(m.Protocol)
	for _, s := range sockets {
		// Unsigned, so that a port below the first is far beyond the last.
		if int(s.Port()-m.ContainerPort) < m.Count && s.serves(m.PodIP) {
			return s, true, nil
		}
	}
	return Socket{}, false, err
}

// CheckSocket looks for the socket that the port leads to. A pod may redirect
// ports inside, as a service mesh does, so only a refused connection is proof.
func (p *Pod) CheckSocket(m Mapping) Step {
	const name = "socket"
	if p == nil {
		return note(name, "not seen, since the pod's namespace was not found")
	}
	socket, found, err := p.listener(m)
	switch {
	case err != nil:
		return note(name, err.Error())
	case found:
		return pass(name, "listening on "+socket.String())
	case m.Protocol == hostport.SCTP && p.hasRawSCTP():
		return note(name, "the pod runs SCTP in user space, where its ports cannot be seen")
	}
	var others []string
	advice := fmt.Sprintf("start the service on port %d, or correct the pod's containerPort", m.ContainerPort)
	for _, protocol := range []hostport.Protocol{hostport.TCP, hostport.UDP, hostport.SCTP} {
		sockets, _ := p.listeners(protocol)
		for _, s := range sockets {
			if s.Protocol == m.Protocol && s.Port() == m.ContainerPort {
				others = slices.Insert(others, 0, s.String())
				advice = fmt.Sprintf("make the service listen on %s or on all %s addresses", m.PodIP, m.family())
			} else {
				others = append(others, s.String())
			}
		}
	}
	instead := "it listens only on " + some(slices.Compact(others))
	if others == nil {
		instead = "it listens on no port at all"
	}
	target := fmt.Sprintf("%s/%s", m.target(), m.Protocol)
	return suspect(name, "nothing listens on "+target, verdictf(NotListening, "nothing in %s listens on %s; %s", m.Owner, target, instead).
		advise(advice+"; to see its sockets", p.command("ss -lnp --"+m.Protocol.String())))
}

func (p *Pod) hasRawSCTP() (found bool) {
	_ = p.do(func() error { // what cannot be read shows none
		for _, file := range []string{"raw", "raw6"} {
			// A raw socket's protocol stands in the place of its port.
			table, _ := os.ReadFile("/proc/thread-self/net/" + file)
			found = found || strings.Contains(string(table), fmt.Sprintf(":%04X ", uint8(hostport.SCTP)))
		}
		return nil
	})
	return found
}

// linkOf returns the pod's interface with an address. Taking an interface down
// removes its IPv6 addresses, so one that is down stands in.
func (p *Pod) linkOf(ip netip.Addr) netlink.Link {
	link := p.holder(ip)
	for _, other := range p.links {
		if link == nil && !isUp(other) && other.Attrs().ParentIndex != 0 && other.Attrs().Flags&net.FlagLoopback == 0 {
			link = other
		}
	}
	return link
}
