package pod

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// Sandbox is what a runtime says of a pod.
type Sandbox struct {
	// Netns is the path of the pod's namespace.
	Netns string `json:"netns"`
	// Links are the node's own interfaces that serve the pod.
	Links []string `json:"links,omitempty"`
}

// Identity is how ADD saw a pod.
type Identity struct {
	Node
	// Sandbox has no symbolic link above the last part of its path, and only links that existed.
	Sandbox
	// NetnsInode is zero if there was no namespace at that path.
	NetnsInode uint64 `json:"netnsInode"`
	// MountNamespace is the inode of the one in which the path was seen.
	MountNamespace uint64 `json:"mountNamespace"`
	// Folder is the folder that held the path.
	Folder FileID `json:"folder"`
	// Link is nil if ADD did not find the pod's interface.
	Link *Link `json:"link,omitempty"`
}

// Identify notes a pod's namespace, and its interface that has the addresses.
func (s Sandbox) Identify(addresses []netip.Addr) Identity {
	s.Links = slices.DeleteFunc(slices.Clone(s.Links), isMissing)
	id := Identity{Node: ThisNode(), Sandbox: s, Link: s.FindLink(mountns.Here(), addresses)}
	id.MountNamespace, _ = namespaceAt("/proc/self/ns/mnt")
	if folder, err := filepath.EvalSymlinks(filepath.Dir(s.Netns)); err == nil && filepath.IsAbs(folder) {
		id.Netns = filepath.Join(folder, filepath.Base(s.Netns))
		id.Folder, _ = identify(folder)
		id.NetnsInode, _ = namespaceAt(id.Netns)
	}
	return id
}

func isMissing(link string) bool { return !LinkExists(link) }

// FindLink returns the pod's interface, or nil. It tries the namespace's path, which it opens in a place, and then
// the node's ends of veths. Those find a pod whose path is hidden, or that keeps its addresses from the kernel.
func (s Sandbox) FindLink(place mountns.Namespace, addresses []netip.Addr) (link *Link) {
	if addresses == nil || slices.ContainsFunc(s.Links, isMissing) {
		return nil
	}
	_ = place.Do(func() error { // a place that cannot be entered has no path to show
		namespace, err := os.OpenFile(s.Netns, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer namespace.Close()
		id, err := netnsIDOf(namespace)
		if err == nil {
			link = linkWith(id, addresses)
		}
		return err
	})
	for i := 0; link == nil && i < len(s.Links); i++ {
		link = peerOf(s.Links[i], addresses)
	}
	if link != nil {
		link.Addresses = addresses
	}
	return link
}

// peerOf returns the other end of a veth, unless that has other addresses instead: Calico uses a name again.
func peerOf(name string, addresses []netip.Addr) *Link {
	veth, err := netlink.LinkByName(name)
	if err != nil || !isPair(veth) || veth.Attrs().NetNsID < 0 {
		return nil
	}
	link := &Link{NetnsID: veth.Attrs().NetNsID, Index: veth.Attrs().ParentIndex, Peer: veth.Attrs().Index}
	held, err := addressesIn(link.NetnsID)
	if err != nil { // the namespace is going
		return nil
	}
	if slices.ContainsFunc(addresses, func(address netip.Addr) bool { return held[address] != 0 }) {
		return link
	}
	for address, index := range held {
		if index == link.Index && address.IsGlobalUnicast() {
			return nil
		}
	}
	return link
}

// IsSame reports whether two ADDs saw the same interface.
func (id Identity) IsSame(other Identity) bool {
	if id.Link != nil && other.Link != nil {
		return !id.IsEarlierBoot() && id.Link.NetnsID == other.Link.NetnsID && id.Link.Index == other.Link.Index && id.Link.Peer == other.Link.Peer
	}
	return !id.IsEarlierBoot() && id.NetnsInode == other.NetnsInode
}
