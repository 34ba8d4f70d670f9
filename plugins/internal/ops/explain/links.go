package explain

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// serviceLink is where kube-proxy binds the addresses of Services under IPVS.
const serviceLink = "kube-ipvs0"

// address is one of a network namespace's own.
type address struct {
	netip.Prefix
	link netlink.Link
}

// network is the interfaces and addresses of the current network namespace.
type network struct {
	links     map[int]netlink.Link
	addresses []address
}

func readNetwork() (network, error) {
	n := network{links: map[int]netlink.Link{}}
	links, err := whole(netlink.LinkList)
	if err != nil {
		return n, fmt.Errorf("listing interfaces: %w", err)
	}
	for _, link := range links {
		n.links[link.Attrs().Index] = link
	}
	addresses, err := whole(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return n, fmt.Errorf("listing addresses: %w", err)
	}
	for _, a := range addresses {
		bits, _ := a.Mask.Size()
		if link := n.links[a.LinkIndex]; link != nil && (a.IP.To4() != nil || !a.IP.IsLinkLocalUnicast()) {
			n.addresses = append(n.addresses, address{netip.PrefixFrom(addrOf(a.IP), bits), link})
		}
	}
	return n, nil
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
		return link.Attrs().Name
	}
	return fmt.Sprint("interface ", index)
}

// holder returns the interface that has an address, or nil.
func (n network) holder(ip netip.Addr) netlink.Link {
	for _, a := range n.addresses {
		if a.Addr() == ip || ip.Is4() && ip.IsLoopback() && a.Contains(ip) {
			return a.link
		}
	}
	return nil
}

func isUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }

func hasCarrier(link netlink.Link) bool { return link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 }

// uplink is an address at which other machines may reach the node.
type uplink struct {
	address
	// usual is true on the interface of the default route, and on all if there is none.
	usual bool
}

// uplinks has the usual ones first. A bridge that has only veth ports is taken
// for a container network's, as docker0 is, unless it has the default route.
func (n network) uplinks(family xtables.Family) (uplinks []uplink) {
	faraway := map[xtables.Family]string{xtables.IPv4: "203.0.113.1", xtables.IPv6: "2001:db8:ffff::1"}[family]
	defaultRoute, err := routeTo(netip.MustParseAddr(faraway), nil)
	wired := map[int]bool{}
	for _, link := range n.links {
		wired[link.Attrs().MasterIndex] = wired[link.Attrs().MasterIndex] || link.Type() != "veth"
	}
	var others []uplink
	for _, a := range n.addresses {
		switch attrs := a.link.Attrs(); {
		case xtables.FamilyOf(a.Addr()) != family, attrs.Flags&net.FlagLoopback != 0, attrs.Name == serviceLink:
		case err == nil && attrs.Index == defaultRoute.LinkIndex:
			uplinks = append(uplinks, uplink{a, true})
		case a.link.Type() == "bridge" && !wired[attrs.Index], a.link.Type() == "veth" && a.IsSingleIP():
		default:
			others = append(others, uplink{a, err != nil})
		}
	}
	return append(uplinks, others...)
}

func routeTo(ip netip.Addr, options *netlink.RouteGetOptions) (netlink.Route, error) {
	if !ip.IsValid() {
		return netlink.Route{}, unix.EDESTADDRREQ
	}
	routes, err := netlink.RouteGetWithOptions(ip.AsSlice(), options)
	switch {
	case err != nil:
		return netlink.Route{}, err
	case len(routes) == 0:
		return netlink.Route{}, unix.ENETUNREACH
	}
	return routes[0], nil
}

// linkSysctl names an IPv4 setting of an interface. In that spelling a dot in the interface's name is a slash.
func linkSysctl(link, setting string) string {
	return "net.ipv4.conf." + strings.ReplaceAll(link, ".", "/") + "." + setting
}

// sysctlIs is false of a setting that cannot be read.
func sysctlIs(name, value string) bool {
	actual, _ := sysctl.Sysctl(name)
	return actual == value
}

func linkNames(uplinks []uplink) (names []string) {
	for _, u := range uplinks {
		if name := u.link.Attrs().Name; !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// gateway returns the node's address in a pod's subnet.
func (n network) gateway(podIP netip.Addr) (gateway netip.Prefix, found bool) {
	for _, a := range n.addresses {
		if a.Contains(podIP) {
			return a.Prefix, true
		}
	}
	return netip.Prefix{}, false
}

func isLocal(ip netip.Addr) bool {
	route, err := routeTo(ip, nil)
	return err == nil && route.Type == unix.RTN_LOCAL
}
