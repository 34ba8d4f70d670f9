// Package route asks the kernel where a packet from this node would go.
package route

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/internal/nfnetlink"
)

// Route is the way to an address.
type Route struct {
	// Local is true of the node's own addresses.
	Local bool
	// Link names the interface that the packet leaves by.
	Link string
}

// To returns an error if there is no route.
func To(address netip.Addr) (Route, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return Route{}, err
	}
	defer unix.Close(fd)
	if _, err := unix.Write(fd, question(address)); err != nil {
		return Route{}, err
	}
	var answer [1024]byte
	size, err := unix.Read(fd, answer[:])
	if err != nil || size < headers || binary.NativeEndian.Uint16(answer[4:]) != unix.RTM_NEWROUTE {
		return Route{}, fmt.Errorf("no route to %s", address)
	}

	const routeType = unix.NLMSG_HDRLEN + 7
	found := Route{Local: answer[routeType] == unix.RTN_LOCAL}
	if index := nfnetlink.Attributes(answer[headers:size]).Get(unix.RTA_OIF); len(index) == 4 {
		link, _ := unix.NewIfreq("")
		link.SetUint32(binary.NativeEndian.Uint32(index))
		err = unix.IoctlIfreq(fd, unix.SIOCGIFNAME, link)
		found.Link = link.Name()
	}
	return found, err
}

const headers = unix.NLMSG_HDRLEN + unix.SizeofRtMsg

func question(address netip.Addr) []byte {
	packet := make(nfnetlink.Attributes, headers).Add(unix.RTA_DST, address.AsSlice())
	binary.NativeEndian.PutUint32(packet, uint32(len(packet)))
	binary.NativeEndian.PutUint16(packet[4:], unix.RTM_GETROUTE)
	binary.NativeEndian.PutUint16(packet[6:], unix.NLM_F_REQUEST)
	packet[unix.NLMSG_HDRLEN], packet[unix.NLMSG_HDRLEN+1] = unix.AF_INET, byte(address.BitLen())
	if address.Is6() {
		packet[unix.NLMSG_HDRLEN] = unix.AF_INET6
	}
	return packet
}
