package hostport

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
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
