// Package pod finds pods' interfaces and the routes to them, and says whether a pod runs.
package pod

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// Life says whether a pod runs.
type Life uint8

// A pod is dead only on proof, because a wrong guess takes a running pod's ports away.
const (
	Unknown Life = iota
	Alive
	Dead
)

// Liveness is a Life and the reason for it.
type Liveness struct {
	Life   Life
	Reason string
}

// Liveness goes by the pod's interface, which need not keep its addresses: gVisor and KubeVirt
// take them off it. It goes by the namespace's path if ADD saw no interface, or if this process cannot look.
func (id Identity) Liveness(host mountns.Namespace) Liveness {
	switch {
	case id.IsEarlierBoot():
		return Liveness{Dead, "its record is from an earlier boot"}
	case id.IsElsewhere():
		return Liveness{Unknown, "its ADD ran in another network namespace than this command"}
	case id.Link == nil:
		return id.livenessByPath(host)
	}
	now, err := linkIn(id.Link.NetnsID, id.Link.Index)
	isGone := errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENODEV) // EINVAL is for the namespace
	switch {
	case err == nil && now.Peer == id.Link.Peer && now.MAC == id.Link.MAC:
		return Liveness{Alive, "its interface exists"}
	case !isGone && (err != nil || now.Peer == id.Link.Peer):
		// Another MAC is a successor, or the same interface after a plugin such as tuning.
		return id.livenessByPath(host)
	case id.Link.wasMoved():
		return Liveness{Unknown, "its interface was moved to another namespace"}
	}
	return Liveness{Dead, "its interface in " + id.Netns + " is gone"}
}

func (l *Link) wasMoved() bool {
	peer, err := netlink.LinkByIndex(l.Peer)
	return l.Peer != 0 && err == nil && peer.Attrs().NetNsID >= 0 && peer.Attrs().NetNsID != l.NetnsID
}

// Lost returns the addresses that the pod's namespace no longer has.
func (l *Link) Lost() []netip.Addr {
	held, err := addressesIn(l.NetnsID)
	return slices.DeleteFunc(slices.Clone(l.Addresses), func(address netip.Addr) bool { return err != nil || held[address] != 0 })
}
