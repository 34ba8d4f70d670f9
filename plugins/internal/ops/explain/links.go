package explain

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/services"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// link is a network interface.
type link struct {
	netlink.Link
	*netlink.LinkAttrs
}

func (l *link) isUp() bool { return l.Flags&net.FlagUp != 0 }

func (l *link) hasCarrier() bool { return l.RawFlags&unix.IFF_LOWER_UP != 0 }

// isService reports whether the link holds Services' addresses, which IPVS needs to be local.
func (l *link) isService() bool { return slices.Contains(services.Links, l.Name) }

// address is one of a network namespace's own.
type address struct {
	netip.Prefix
	*link
	// usual is for an uplink. It is true on the link of the default route, and on all if there is none.
	usual bool
}

// network is the interfaces, addresses and listening sockets of the current network namespace.
type network struct {
	links     map[int]*link
	addresses []address
	sockets   []Socket
}

func readNetwork() (network, error) {
	n := network{links: map[int]*link{}, sockets: allSockets()}
	links, err := whole(netlink.LinkList)
	for _, l := range links {
		n.links[l.Attrs().Index] = &link{l, l.Attrs()}
	}
	addresses, addressErr := whole(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	for _, a := range addresses {
		bits, _ := a.Mask.Size()
		if link := n.links[a.LinkIndex]; link != nil {
			n.addresses = append(n.addresses, address{netip.PrefixFrom(addrOf(a.IP), bits), link, false})
		}
	}
	return n, cmp.Or(err, addressErr)
}

// whole repeats a dump that a change interrupted.
func whole[T any](dump func() ([]T, error)) (items []T, err error) {
	for range 10 {
		if items, err = dump(); err != netlink.ErrDumpInterrupted { //nolint:errorlint // it is never wrapped
			return items, err
		}
	}
	return items, nil // pods come and go all the time, and the rest of the list is sound
}

func addrOf(ip net.IP) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}

func (n network) name(index int) string {
	if link := n.links[index]; link != nil {
		return link.Name
	}
	return "no link"
}

// holder returns an address with its interface.
func (n network) holder(ip netip.Addr) (address, bool) {
	for _, a := range n.addresses {
		if a.Addr() == ip {
			return a, true
		}
	}
	return address{}, false
}

// allLinks stands for a link that is not known, as in the names of sysctls.
const allLinks = "all"

// linkTo names the link that the route to an address leaves by, or else allLinks.
func (n network) linkTo(ip netip.Addr) string {
	route, err := routeTo(ip, nil)
	if err != nil {
		return allLinks
	}
	return n.name(route.LinkIndex)
}

// uplinks returns the addresses at which other machines may reach the node, the usual ones first. A bridge
// that has only veth ports is taken for a container network's, as docker0 is, unless it has the default route.
func (n network) uplinks(faraway netip.Addr) (uplinks []address) {
	defaultLink := n.linkTo(faraway)
	wired := map[int]bool{}
	for _, l := range n.links {
		wired[l.MasterIndex] = wired[l.MasterIndex] || l.Type() != "veth"
	}
	var others []address
	for _, a := range n.addresses {
		a.usual = a.Name == defaultLink || defaultLink == allLinks
		switch {
		case a.Addr().Is4() != faraway.Is4(), !a.Addr().IsGlobalUnicast(), a.Flags&net.FlagLoopback != 0, a.isService():
		case a.Name == defaultLink:
			uplinks = append(uplinks, a)
		case a.Type() == "bridge" && !wired[a.Index], a.Type() == "veth" && a.IsSingleIP():
		default:
			others = append(others, a)
		}
	}
	return append(uplinks, others...)
}

// lookup is what a route may depend on, beside the destination.
type lookup = netlink.RouteGetOptions

func routeTo(ip netip.Addr, options *lookup) (none netlink.Route, err error) {
	if !ip.IsValid() {
		return none, unix.EDESTADDRREQ
	}
	routes, err := netlink.RouteGetWithOptions(ip.AsSlice(), options)
	if len(routes) == 0 {
		return none, cmp.Or(err, error(unix.ENETUNREACH))
	}
	return routes[0], nil
}

// linkSysctl names a setting of an interface. In that spelling a dot in the interface's name is a slash.
func linkSysctl(family xtables.Family, link, setting string) string {
	return fmt.Sprintf("net.%s.conf.%s.%s", strings.ToLower(family.String()), strings.ReplaceAll(link, ".", "/"), setting)
}

// sysctlIs is false of a setting that cannot be read.
func sysctlIs(name, value string) bool {
	actual, _ := sysctl.Sysctl(name)
	return actual == value
}

func linkNames(uplinks []address) (names []string) {
	for _, u := range uplinks {
		if !slices.Contains(names, u.Name) {
			names = append(names, u.Name)
		}
	}
	return names
}

// subnetOf returns the node's own address in the subnet of another; with none, just the other address.
func (n network) subnetOf(ip netip.Addr) netip.Prefix {
	for _, a := range n.addresses {
		if a.Contains(ip) {
			return a.Prefix
		}
	}
	return hostport.Only(ip)
}

func (n network) hasSubnet(l *link, ip netip.Addr) bool {
	return slices.ContainsFunc(n.addresses, func(a address) bool { return a.link == l && a.Contains(ip) })
}

func isLocal(ip netip.Addr) bool {
	route, _ := routeTo(ip, nil) // with no route, it is not
	return route.Type == unix.RTN_LOCAL
}
