package pod

import (
	"cmp"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// Link is a pod's interface. It can be found again by the ID that the node has for
// the pod's namespace, whatever became of that namespace's path. Looking needs
// CAP_NET_ADMIN and Linux 4.20, and enters no namespace.
type Link struct {
	NetnsID int `json:"netnsID"`
	Index   int `json:"index"`
	// Peer is the index on the node of a veth's other end, which the kernel does not hand out again.
	Peer int `json:"peer,omitempty"`
	// MAC tells any other kind of interface from its successor.
	MAC       string       `json:"mac,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
}

// Bridge returns the index of the bridge that the link is plugged into; zero if there is none.
func (l *Link) Bridge() int {
	if l == nil || l.Peer == 0 {
		return 0
	}
	peer, err := netlink.LinkByIndex(l.Peer)
	if err != nil {
		return 0
	}
	return peer.Attrs().MasterIndex
}

func isPair(link netlink.Link) bool { return link.Type() == "veth" || link.Type() == "netkit" }

// netnsIDOf gives the namespace an ID if it has none.
func netnsIDOf(namespace *os.File) (int, error) {
	fd := int(namespace.Fd())
	id, err := netlink.GetNetNsIdByFd(fd)
	if err == nil && id < 0 {
		_ = netlink.SetNetNsIdByFd(fd, -1) // the kernel picks one, unless another process was faster
		return netlink.GetNetNsIdByFd(fd)
	}
	return id, err
}

// linkWith finds the interface in a namespace that has one of the addresses; nil if there is none.
func linkWith(netnsID int, addresses []netip.Addr) *Link {
	held, _ := addressesIn(netnsID) // what cannot be read is not found
	for _, address := range addresses {
		if index := held[address]; index != 0 {
			link, _ := linkIn(netnsID, index)
			return link
		}
	}
	return nil
}

// linkIn returns an interface of another namespace, without its addresses.
func linkIn(netnsID, index int) (*Link, error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(netnsID))))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(answers) == 0 {
		return nil, cmp.Or(err, error(unix.ENODEV))
	}
	link, err := netlink.LinkDeserialize(nil, answers[0])
	switch {
	case err != nil:
		return nil, err
	case isPair(link):
		return &Link{NetnsID: netnsID, Index: index, Peer: link.Attrs().ParentIndex}, nil
	}
	return &Link{NetnsID: netnsID, Index: index, MAC: link.Attrs().HardwareAddr.String()}, nil
}

// addressesIn returns the addresses in another namespace, with their interfaces' indexes.
// The library has no call that names a namespace by its ID.
func addressesIn(netnsID int) (map[netip.Addr]int, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	// Without this option the kernel ignores the ID, and lists the node's own addresses.
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	request.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(netnsID))))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
	held := map[netip.Addr]int{}
	for _, answer := range answers {
		header := nl.DeserializeIfAddrmsg(answer)
		attributes := netfilter.Attributes(answer[header.Len():])
		own := attributes.Get(unix.IFA_LOCAL) // on a point-to-point link IFA_ADDRESS is the other end's
		if own == nil {
			own = attributes.Get(unix.IFA_ADDRESS)
		}
		if address, ok := netip.AddrFromSlice(own); ok {
			held[address] = int(header.Index)
		}
	}
	return held, err
}

// LastLink returns the highest index among the node's interfaces. A later pod's veth gets a higher one.
// It lists their IPv4 settings, which are far shorter than the links themselves.
func LastLink() (index int) {
	const indexAt = 8 // behind the message's header and that of its first attribute, NETCONFA_IFINDEX
	request := nl.NewNetlinkRequest(unix.RTM_GETNETCONF, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfAddrmsg(unix.AF_INET))
	answers, _ := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNETCONF) // without them, the pod's own veth stands in
	for _, answer := range answers {
		index = max(index, int(int32(nl.NativeEndian().Uint32(answer[indexAt:]))))
	}
	return index
}
