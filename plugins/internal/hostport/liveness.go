package hostport

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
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

// NodeIdentity is one boot of the node, and the network namespace that holds its rules.
type NodeIdentity struct {
	Boot string `json:"boot"`
	// NodeNetns is the namespace's inode. Files of the first release do not have it.
	NodeNetns uint64 `json:"nodeNetns,omitempty"`
}

// ThisNode returns the node that this process is on. A part that cannot be read is not compared.
var ThisNode = sync.OnceValue(func() (n NodeIdentity) {
	n.Boot, _ = sysctl.Sysctl("kernel.random.boot_id")
	n.NodeNetns, _ = namespaceAt("/proc/thread-self/ns/net")
	return n
})

// IsEarlierBoot reports whether the node has booted since.
func (n NodeIdentity) IsEarlierBoot() bool {
	return n.Boot != "" && ThisNode().Boot != "" && n.Boot != ThisNode().Boot
}

// IsElsewhere reports whether the rules are in another network namespace than this process.
func (n NodeIdentity) IsElsewhere() bool {
	return !n.IsEarlierBoot() && n.NodeNetns != 0 && ThisNode().NodeNetns != 0 && n.NodeNetns != ThisNode().NodeNetns
}

// FindLink returns the pod's interface that has the addresses; nil if there is none,
// or if this process cannot look. The namespace's path is opened in a place.
func (s NetnsIdentity) FindLink(place mountns.Namespace, addresses []netip.Prefix) *PodLink {
	var namespace *os.File
	if place.Do(func() (err error) {
		namespace, err = os.OpenFile(s.Netns, os.O_RDONLY|unix.O_NONBLOCK, 0)
		return err
	}) != nil {
		return nil
	}
	defer namespace.Close()
	link, _ := observeLink(namespace, addresses)
	return link
}

// Liveness goes by the pod's interface. It goes by the namespace's path if ADD
// saw no interface with the pod's address, or if this process cannot look.
func (s NetnsIdentity) Liveness(host mountns.Namespace) Liveness {
	switch {
	case s.IsEarlierBoot():
		return Liveness{Dead, "its record is from an earlier boot"}
	case s.IsElsewhere():
		return Liveness{Unknown, errElsewhere.Error()}
	case s.Link == nil:
		return s.livenessByPath(host)
	}
	switch s.Link.state() {
	case linkInPlace:
		return Liveness{Alive, fmt.Sprintf("its interface has the address %s", s.Link.Addresses[0])}
	case linkWithoutAddress:
		if byPath := s.livenessByPath(host); s.Link.Peer == 0 && byPath.Life == Dead {
			return byPath
		}
		return Liveness{Unknown, "its interface has lost a mapped address"}
	case linkMoved:
		return Liveness{Unknown, "its interface was moved to another namespace"}
	case linkGone:
		return Liveness{Dead, "its interface in " + s.Netns + " is gone"}
	default:
		return s.livenessByPath(host)
	}
}

var errElsewhere = errors.New("its ADD ran in another network namespace than this command")
