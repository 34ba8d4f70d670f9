package hostport

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// PodLink is a pod's interface as ADD saw it. It can be found again by the ID that
// the node has for the pod's namespace, whatever became of that namespace's path.
// Looking needs CAP_NET_ADMIN and Linux 4.20, and enters no namespace.
type PodLink struct {
	NetnsID int `json:"netnsID"`
	Index   int `json:"index"`
	// Peer is the index on the node of a veth's other end, which the kernel does not hand out again.
	Peer int `json:"peer,omitempty"`
	// MAC tells any other kind of interface from its successor.
	MAC       string       `json:"mac,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
}

// observeLink finds the interface in a namespace that has the addresses; nil if there is none.
func observeLink(namespace *os.File, addresses []netip.Prefix) (*PodLink, error) {
	fd := int(namespace.Fd())
	id, err := netlink.GetNetNsIdByFd(fd)
	if err == nil && id < 0 {
		_ = netlink.SetNetNsIdByFd(fd, -1) // the kernel picks one, unless another process was faster
		id, err = netlink.GetNetNsIdByFd(fd)
	}
	if err != nil {
		return nil, err
	}
	held, err := addressesIn(id)
	link := &PodLink{NetnsID: id}
	for _, address := range addresses {
		if index := held[address.Addr()]; index != 0 && (link.Index == 0 || link.Index == index) {
			link.Index, link.Addresses = index, append(link.Addresses, address.Addr())
		}
	}
	if link.Index == 0 {
		return nil, err
	}
	if link.Peer, link.MAC, err = link.identify(); err != nil {
		return nil, err
	}
	return link, nil
}

// linkState is what became of a PodLink.
type linkState uint8

const (
	linkUnreadable linkState = iota
	linkInPlace
	linkWithoutAddress
	// linkOtherMAC is a successor, or the same interface after a plugin such as tuning.
	linkOtherMAC
	linkMoved
	linkGone
)

func (l *PodLink) state() linkState {
	peer, mac, err := l.identify()
	switch {
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENODEV), err == nil && peer != l.Peer: // EINVAL is for the namespace
		if link, err := netlink.LinkByIndex(l.Peer); l.Peer != 0 && err == nil && link.Attrs().NetNsID != l.NetnsID && link.Attrs().NetNsID >= 0 {
			return linkMoved
		}
		return linkGone
	case err != nil:
		return linkUnreadable
	}
	switch held, err := addressesIn(l.NetnsID); {
	case err != nil:
		return linkUnreadable
	case slices.ContainsFunc(l.Addresses, func(address netip.Addr) bool { return held[address] == 0 }):
		return linkWithoutAddress
	case mac != l.MAC:
		return linkOtherMAC
	}
	return linkInPlace
}

func (l *PodLink) identify() (peer int, mac string, err error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(l.Index)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(l.NetnsID))))
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(answers) == 0 {
		return 0, "", cmp.Or(err, error(unix.ENODEV))
	}
	link, err := netlink.LinkDeserialize(nil, answers[0])
	switch {
	case err != nil:
		return 0, "", err
	case link.Type() == "veth", link.Type() == "netkit":
		return link.Attrs().ParentIndex, "", nil
	}
	return 0, link.Attrs().HardwareAddr.String(), nil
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

// PodAddresses are the addresses in every namespace that a link of the node leads
// to. They are read on first use.
type PodAddresses struct {
	held map[netip.Addr]int
	err  error
}

// Lacks reports whether it is certain that no pod has the address.
func (p *PodAddresses) Lacks(address netip.Addr) bool {
	if p.held == nil {
		p.held = map[netip.Addr]int{}
		var links []netlink.Link
		links, p.err = netlink.LinkList()
		for _, link := range links {
			if id := link.Attrs().NetNsID; id >= 0 {
				held, err := addressesIn(id)
				if maps.Copy(p.held, held); !errors.Is(err, unix.EINVAL) { // that namespace is going
					p.err = cmp.Or(p.err, err)
				}
			}
		}
	}
	return p.err == nil && p.held[address] == 0
}
