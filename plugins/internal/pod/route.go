package pod

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/services"
)

// Route is the way from this node to an address.
type Route struct {
	// Local is true of the node's own addresses.
	Local bool
	// Link names the interface that the packet leaves by.
	Link string
}

// RouteTo asks the kernel where a packet would go. It returns an error if there is no route.
func RouteTo(address netip.Addr) (Route, error) { return lookUpRoute(address, nil) }

func lookUpRoute(address netip.Addr, options *netlink.RouteGetOptions) (Route, error) {
	routes, err := netlink.RouteGetWithOptions(address.AsSlice(), options)
	if err != nil || len(routes) == 0 {
		return Route{}, fmt.Errorf("no route to %s: %w", address, err)
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return Route{}, err
	}
	return Route{Local: routes[0].Type == unix.RTN_LOCAL, Link: link.Attrs().Name}, nil
}

// IsHostAddress reports whether host ports are mapped at an address. They are not at ::1, nor at a Service's that is bound to the node.
func IsHostAddress(address netip.Addr) bool {
	route, _ := lookUpRoute(address, &netlink.RouteGetOptions{FIBMatch: true}) // with no route it is not local
	return route.Local && !slices.Contains(services.Links, route.Link) && address != netip.IPv6Loopback()
}

// IsOnBridge reports whether an address is on the network of one of the node's bridges.
func IsOnBridge(address netip.Addr) bool {
	routes, err := netlink.RouteGet(address.AsSlice())
	if err != nil || len(routes) == 0 || routes[0].Gw != nil {
		return false
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	return err == nil && link.Type() == "bridge"
}
