package wire

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Bridge is a pod network with a subnet in each family. Its number is from 1 to 99.
type Bridge int

// gateway is the node's own host number on each bridge.
const gateway = 1

// Name is the bridge's interface.
func (b Bridge) Name() string { return fmt.Sprint("cni", int(b)) }

// Addresses are those of a host on the bridge, IPv4 first.
func (b Bridge) Addresses(host int) []netip.Prefix {
	return []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(b), 0, byte(host)}), 24),
		netip.PrefixFrom(netip.AddrFrom16([16]byte{0: 0xfd, 3: byte(b), 15: byte(host)}), 64),
	}
}

// Gateway is the node's address on the bridge, in the family of another.
func (b Bridge) Gateway(family netip.Addr) netip.Addr {
	if family.Is4() {
		return b.Addresses(gateway)[0].Addr()
	}
	return b.Addresses(gateway)[1].Addr()
}

// mac goes with the host number, so that no neighbour entry is outdated when an address is reused.
func (b Bridge) mac(host int) net.HardwareAddr {
	return net.HardwareAddr{2, 0, 0, 0, byte(b), byte(host)}
}

// AddBridge gives the node a bridge with addresses of its own.
func (n *Netns) AddBridge(b Bridge) {
	n.AddDevice(b.Name(), b.mac(gateway), b.Addresses(gateway)...)
}

// AddDevice makes an interface that leads nowhere yet. The kernel picks a MAC for nil.
func (n *Netns) AddDevice(name string, mac net.HardwareAddr, addresses ...netip.Prefix) {
	n.Do(func() {
		device := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name, HardwareAddr: mac, TxQLen: -1}, MulticastSnooping: new(false)}
		must(n.t, netlink.LinkAdd(device))
		n.configure(name, addresses...)
	})
}

// Cable joins two namespaces with an interface of that name in each.
func (n *Netns) Cable(name string, addresses []netip.Prefix, peer *Netns, peerAddresses []netip.Prefix) {
	n.Do(func() {
		n.addVeth(name, peer, name, nil)
		n.configure(name, addresses...)
	})
	peer.Do(func() { peer.configure(name, peerAddresses...) })
}

func (n *Netns) addVeth(name string, peer *Netns, peerName string, peerMAC net.HardwareAddr) {
	veth := netlink.NewVeth(netlink.LinkAttrs{Name: name, TxQLen: -1, NumTxQueues: 1, NumRxQueues: 1})
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = peerName, peerMAC, netlink.NsFd(peer.handle.Fd())
	must(n.t, netlink.LinkAdd(veth))
}

// link and configure run inside Do.
func (n *Netns) link(name string) netlink.Link {
	link, err := netlink.LinkByName(name)
	must(n.t, err)
	return link
}

func (n *Netns) configure(name string, addresses ...netip.Prefix) netlink.Link {
	link := n.link(name)
	must(n.t, netlink.LinkSetUp(link))
	for _, address := range addresses {
		must(n.t, netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(address), Flags: unix.IFA_F_NODAD}))
	}
	return link
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func everywhere(family netip.Addr) *net.IPNet { return ipNet(netip.PrefixFrom(family, 0).Masked()) }

// Link is a pod's interface on a bridge.
type Link struct {
	Bridge Bridge
	// Host is from 2 to 254, and gives the addresses.
	Host int
	// Name is the interface's in the pod.
	Name       string
	IPv4, IPv6 Reach
	// Veth is the name of its peer on the node; empty for one that goes with the addresses.
	Veth string
}

// Reach is how far a link leads in one family.
type Reach int

// Each has what the one before it has.
const (
	NoAddress Reach = iota
	Subnet
	DefaultRoute
)

// Reach returns how far the link leads in the family of an address.
func (l Link) Reach(family netip.Addr) Reach {
	if family.Is4() {
		return l.IPv4
	}
	return l.IPv6
}

// Addresses are the pod's on the link.
func (l Link) Addresses() (addresses []netip.Prefix) {
	for _, address := range l.Bridge.Addresses(l.Host) {
		if l.Reach(address.Addr()) != NoAddress {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func (l Link) veth() string { return cmp.Or(l.Veth, fmt.Sprintf("veth%d-%d", l.Bridge, l.Host)) }

// Plug does an interface plugin's ADD. Of a pod's default routes, the latest counts.
func (n *Netns) Plug(pod *Netns, l Link) {
	var veth netlink.Link
	n.Do(func() {
		n.addVeth(l.veth(), pod, l.Name, l.Bridge.mac(l.Host))
		bridge := n.link(l.Bridge.Name())
		veth = n.configure(l.veth())
		must(n.t, netlink.LinkSetMaster(veth, bridge))
		must(n.t, netlink.LinkSetHairpin(veth, true))
		// A packet to a dead pod is then lost, and not queued for the address's next owner.
		for _, address := range l.Addresses() {
			must(n.t, netlink.NeighSet(&netlink.Neigh{
				LinkIndex: bridge.Attrs().Index, State: netlink.NUD_PERMANENT, IP: address.Addr().AsSlice(), HardwareAddr: l.Bridge.mac(l.Host),
			}))
		}
	})
	pod.Do(func() {
		link := pod.configure(l.Name, l.Addresses()...)
		for _, address := range l.Addresses() {
			if family := address.Addr(); l.Reach(family) == DefaultRoute {
				must(n.t, netlink.RouteAdd(&netlink.Route{
					LinkIndex: link.Attrs().Index, Dst: everywhere(family), Gw: l.Bridge.Gateway(family).AsSlice(), Priority: 1<<30 - veth.Attrs().Index,
				}))
			}
		}
		pod.link(l.Name) // asking for a link makes the kernel act on its carrier now
	})
	n.Do(func() {
		n.link(l.veth())
		n.link(l.Bridge.Name())
	})
}

// Unplug deletes both ends of the link.
func (n *Netns) Unplug(l Link) {
	n.Do(func() { must(n.t, netlink.LinkDel(n.link(l.veth()))) })
}

// Result is the JSON that the bridge plugin would return for the link.
func (l Link) Result(pod *Netns, cniVersion string) string {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Interfaces: []*current.Interface{
		{Name: l.Bridge.Name()}, {Name: l.veth()}, {Name: l.Name, Mac: l.Bridge.mac(l.Host).String(), Sandbox: pod.Path},
	}}
	for _, address := range l.Addresses() {
		gateway := l.Bridge.Gateway(address.Addr()).AsSlice()
		result.IPs = append(result.IPs, &current.IPConfig{Interface: new(2), Address: *ipNet(address), Gateway: gateway})
		if l.Reach(address.Addr()) == DefaultRoute {
			result.Routes = append(result.Routes, &types.Route{Dst: *everywhere(address.Addr()), GW: gateway})
		}
	}
	converted, err := result.GetAsVersion(cniVersion)
	must(pod.t, err)
	text, err := json.Marshal(converted)
	must(pod.t, err)
	return string(text)
}
