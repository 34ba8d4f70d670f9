package explain

import (
	"bytes"
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

type podID struct {
	attachment *inventory.AttachmentState
	address    netip.Addr
}

// podSide is where one address of a pod is. What is not known is zero.
type podSide struct {
	link pod.Link
	// peer is the node's end of the pod's veth, and own is that or its bridge.
	peer, own *link
	// out names the link that the node's route to the address leaves by.
	out string
	// subnet is the node's own address in the pod's subnet, or else just the pod's.
	subnet netip.Prefix
	inside *podNetns
}

func (c *Checker) locate(row inventory.Row) *podSide {
	side := &podSide{out: c.linkTo(row.PodIP), subnet: c.subnetOf(row.PodIP)}
	var path string
	if record := row.Of.Record; record != nil && record.Netns.Link != nil {
		path, side.link = record.Netns.Netns, *record.Netns.Link
	} else if links := c.finder.At(row.PodIP); len(links) == 1 {
		side.link = links[0]
	} else {
		return side
	}
	side.peer = c.links[side.link.Peer]
	if side.peer != nil {
		side.own = cmp.Or(c.links[side.peer.MasterIndex], side.peer)
	}
	side.inside = c.enter(path, side.link.Index)
	if side.inside == nil {
		side.inside = c.enter(c.netnsPaths()[side.link.NetnsID], side.link.Index)
	}
	return side
}

// podNetns is the inside of a pod's network namespace.
type podNetns struct {
	ns.NetNS
	network
	// link is the interface that the mapping leads to.
	link *link
	// rules are read on first use.
	rules *ruleset
}

// enter opens a path here or on the host. It returns nil without CAP_SYS_ADMIN.
func (c *Checker) enter(path string, index int) *podNetns {
	p := &podNetns{}
	open := func() (err error) {
		p.NetNS, err = ns.GetNS(path)
		return err
	}
	if open() != nil && c.node.Host.Do(open) != nil {
		return nil
	}
	p.do(func() { p.network, _ = readNetwork() }) // with no link, the pod counts as not entered
	p.link = p.links[index]
	if p.link == nil {
		p.Close()
		return nil
	}
	return p
}

// readNetnsPaths is for a pod with no record, or whose path is in the runtime's own mount namespace.
func (c *Checker) readNetnsPaths() map[int]string {
	paths := map[int]string{}
	_ = c.node.Host.Do(func() error { // a host that cannot be entered has none to show
		processes, _ := filepath.Glob("/proc/[0-9]*/ns/net")
		named, _ := filepath.Glob("/run/netns/*")
		for _, path := range append(processes, named...) {
			file, _ := os.Open(path)
			if id, err := netlink.GetNetNsIdByFd(int(file.Fd())); err == nil {
				paths[id] = path
			}
			file.Close()
		}
		return nil
	})
	return paths
}

func (p *podNetns) do(f func()) {
	_ = p.Do(func(ns.NetNS) error { // enter has found out whether this works
		f()
		return nil
	})
}

// seesStack reports whether the pod's sockets and routes are those of its namespace. gVisor takes
// the address off the interface, and a virtual machine gets its packets through a tap device.
func (m *mapping) seesStack() bool {
	if m.inside == nil {
		return false
	}
	for _, l := range m.inside.links {
		if tap, ok := l.Link.(*netlink.Tuntap); ok && tap.Mode == netlink.TUNTAP_MODE_TAP {
			return false
		}
	}
	_, held := m.inside.holder(m.PodIP)
	return held
}

// podSockets returns those that take the mapping's packets.
func (m *mapping) podSockets() []Socket {
	if m.inside == nil {
		return nil
	}
	return m.inside.listeners(m.Protocol, m.PodIP, m.ContainerPort, m.Count)
}

// checkSocket looks for what takes the port in the pod: a socket, or a rule that passes it on.
func (m *mapping) checkSocket() (step Step) {
	if sockets := m.podSockets(); sockets != nil {
		return pass("listening on %s", sockets[0])
	}
	if !m.seesStack() {
		return note("the pod's sockets cannot be seen from here")
	}
	m.inside.do(func() { step = m.checkWithoutSocket() })
	if step.Status != "" {
		return step
	}
	others := m.inside.sockets
	advice := "start the service on that port, or correct the pod's containerPort"
	i := slices.IndexFunc(others, func(s Socket) bool { return s.Protocol == m.Protocol && s.Port() == m.ContainerPort })
	if i >= 0 {
		others, advice = others[i:], "make the service listen on the pod's address, or on all of that family"
	}
	return suspect(NotListening, "nothing in %s listens on %s/%s; its sockets: %s",
		m.Owner, m.target, m.Protocol, some(others)).
		advise("%s", advice)
}

// checkWithoutSocket runs in the pod. It finds the rule of a sidecar, or of a pod that only forwards.
func (m *mapping) checkWithoutSocket() Step {
	p := m.inside
	// A raw socket's protocol stands in the place of its port.
	raw, _ := os.ReadFile("/proc/thread-self/net/raw")
	if m.Protocol == hostport.SCTP && bytes.Contains(raw, []byte(":0084 ")) {
		return note("the pod runs SCTP in user space, where its ports cannot be seen")
	}
	if p.rules == nil {
		p.rules = readRuleset(m.ctx, &netfilter.Conn{})
	}
	defer p.rules.conn.Close() // the next use opens it again
	for _, r := range p.rules.walkHook(trace.Prerouting, m.requestTo(m.target, p.link.Name)) {
		setting := forwardingSysctl(m.family, p.link.Name)
		switch {
		case r.has(netfilter.DNAT) && setting != "" && !isLocal(r.To.Addr()):
			return suspect(ForwardingOff, "%s passes the port on to %s, but %s is 0 inside it", m.Owner, r.To, setting).
				advise("set that sysctl in the pod's securityContext; until the pod is recreated").
				run("nsenter --net=%s sysctl -w %s=1", p.Path(), setting)
		case r.translates(), r.has(netfilter.TProxy):
			return pass("the pod passes the port on, by %s", r)
		}
	}
	return nothingToSay
}
