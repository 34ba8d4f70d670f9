package pod

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Finder finds pods by address, in every namespace that a link of the node leads to. It reads them on first use.
type Finder struct {
	links     []netlink.Link
	byAddress map[netip.Addr][]Link
	// addressed has the node's links whose other end has an address that can be routed to.
	addressed map[int]bool
	err       error
}

func (f *Finder) read() {
	if f.byAddress != nil {
		return
	}
	f.byAddress, f.addressed = map[netip.Addr][]Link{}, map[int]bool{}
	f.links, f.err = netlink.LinkList()
	for _, link := range f.links {
		peer := link.Attrs()
		if peer.NetNsID < 0 || !isPair(link) {
			continue
		}
		held, err := addressesIn(peer.NetNsID)
		if !errors.Is(err, unix.EINVAL) { // that namespace is going
			f.err = cmp.Or(f.err, err)
		}
		for address, index := range held {
			found := Link{NetnsID: peer.NetNsID, Index: peer.ParentIndex, Peer: peer.Index, Addresses: []netip.Addr{address}}
			f.byAddress[address] = append(f.byAddress[address], found)
			f.addressed[peer.Index] = f.addressed[peer.Index] || index == peer.ParentIndex && address.IsGlobalUnicast()
		}
	}
}

// At returns the interfaces that lead from the node to a namespace with the address.
func (f *Finder) At(address netip.Addr) []Link {
	f.read()
	return f.byAddress[address]
}

// IsVacant reports whether it is certain that no pod has the address. Not finding it proves nothing
// if the route to it leads to a router, a LAN, a macvlan, or a pod that keeps its addresses from the kernel.
func (f *Finder) IsVacant(address netip.Addr) bool {
	if len(f.At(address)) > 0 || f.err != nil {
		return false
	}
	routes, err := netlink.RouteGet(address.AsSlice())
	if err != nil || len(routes) == 0 {
		return true
	}
	return !slices.ContainsFunc(f.links, func(link netlink.Link) bool {
		attributes := link.Attrs()
		isOnRoute := attributes.MasterIndex == routes[0].LinkIndex || attributes.Index == routes[0].LinkIndex && link.Type() != "bridge"
		return isOnRoute && !f.addressed[attributes.Index]
	}) && routes[0].Gw == nil
}
