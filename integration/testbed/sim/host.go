package sim

import (
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// The places that are not containers.
const (
	TheNode = "the node"
	TheLAN  = "the LAN"
)

// Host is a node's network namespace, with its LAN and its containers.
type Host struct {
	Options
	Self, LAN *wire.Netns

	node       *testbed.Node
	containers map[string]*container
	plugged    map[attachmentKey]plugged
}

// Options say how a host's runtime behaves.
type Options struct {
	Prober *wire.Prober
	// ContainerPorts are those on which each container answers with its name.
	ContainerPorts []int
	// StrictRPFilter makes containers drop a packet that does not come by their route to its source.
	StrictRPFilter bool
	// CacheDir is where the runtime keeps libcni's cache; empty for none.
	CacheDir string
}

type container struct {
	netns *wire.Netns
	links int
}

type attachmentKey struct{ container, ifName string }

func (a Attachment) key() attachmentKey { return attachmentKey{a.Container, a.Link.Name} }

// plugged is what the runtime remembers of an interface, also after it has gone.
type plugged struct{ netns, veth, result string }

// NewHost returns a host with no container. The namespaces stay the caller's.
func NewHost(n *testbed.Node, self, lan *wire.Netns, options Options) *Host {
	return &Host{
		Options: options, Self: self, LAN: lan, node: n,
		containers: map[string]*container{}, plugged: map[attachmentKey]plugged{},
	}
}

// Plug does the interface plugin's ADD, and first starts the container if it does not run.
func (h *Host) Plug(a Attachment) {
	c := h.containers[a.Container]
	if c == nil {
		c = h.start(a.Container)
	}
	a.Link.Veth = "veth" + rand.Text()[:8] // as with bridge, an address's next owner gets another name
	h.Self.Plug(c.netns, a.Link)
	c.links++
	h.plugged[a.key()] = plugged{netns: c.netns.Path, veth: a.Link.Veth, result: a.Link.Result(c.netns, a.Network.Version)}
}

func (h *Host) start(name string) *container {
	netns := wire.NewNetns(h.node.T, "/run/netns/"+name+"-"+rand.Text()[:8])
	filter := "0"
	if h.StrictRPFilter {
		filter = "1"
	}
	netns.Sysctl("net.ipv4.conf.all.rp_filter", filter)
	netns.Sysctl("net.ipv4.conf.default.rp_filter", filter)
	h.Prober.Serve(netns, name, h.ContainerPorts...)
	h.containers[name] = &container{netns: netns}
	return h.containers[name]
}

// Unplug takes the attachment's interface away, and ends the container with its last one.
func (h *Host) Unplug(a Attachment) {
	a.Link.Veth = h.plugged[a.key()].veth
	h.Self.Unplug(a.Link)
	c := h.containers[a.Container]
	c.links--
	if c.links == 0 {
		c.netns.Close()
		delete(h.containers, a.Container)
	}
}

// Close ends every container.
func (h *Host) Close() {
	for _, c := range h.containers {
		c.netns.Close()
	}
	clear(h.containers)
}

// Places lists the node, the LAN and the running containers, always in the same order.
func (h *Host) Places() []string {
	return append(slices.Sorted(maps.Keys(h.containers)), TheLAN, TheNode)
}

// Netns returns the namespace of a place; nil for a container that does not run.
func (h *Host) Netns(place string) *wire.Netns {
	switch c := h.containers[place]; {
	case place == TheNode:
		return h.Self
	case place == TheLAN:
		return h.LAN
	case c != nil:
		return c.netns
	}
	return nil
}

// Packet is a probe and the place that sends it.
type Packet struct {
	From string
	wire.Probe
}

func (p Packet) String() string { return fmt.Sprintf("a packet from %s to %s", p.From, p.Probe) }

// Send returns at the answer, at a refusal, or once it has waited that long.
func (h *Host) Send(p Packet, wait time.Duration) (outcome wire.Outcome) {
	h.Netns(p.From).Do(func() { outcome = h.Prober.Send(p.Probe, wait) })
	return outcome
}

// SendUntil sends the packet again, for as long as it has patience, while there is no answer and
// the outcome is not final. The kernel may hold back a link's first packets while it sets the link up.
func (h *Host) SendUntil(p Packet, patience time.Duration, final func(wire.Outcome) bool) wire.Outcome {
	outcome := h.Send(p, 0)
	deadline := time.Now().Add(patience)
	for !outcome.Answered && !final(outcome) && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
		outcome = h.Send(p, patience/10)
	}
	return outcome
}
