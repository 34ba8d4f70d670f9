package pod

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"golang.org/x/sys/unix"
)

// Node is one boot of the node, and the network namespace that holds its rules. A part that is zero is not compared.
type Node struct {
	Boot string `json:"boot"`
	// NodeNetns is the namespace's inode, which the kernel hands out again, and Cookie its number within the boot.
	NodeNetns uint64 `json:"nodeNetns,omitempty"`
	Cookie    uint64 `json:"nodeCookie,omitempty"`
}

// ThisNode returns the node that this process is on.
var ThisNode = sync.OnceValue(func() (n Node) {
	n.Boot, _ = sysctl.Sysctl("kernel.random.boot_id")
	n.NodeNetns, _ = namespaceAt("/proc/thread-self/ns/net")
	if socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
		defer unix.Close(socket)
		n.Cookie, _ = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE) // from Linux 5.14
	}
	return n
})

func differs[T comparable](a, b T) bool {
	var unknown T
	return a != unknown && b != unknown && a != b
}

// IsEarlierBoot reports whether the node has started anew since. One that is a container, as in kind, keeps its boot ID.
func (n Node) IsEarlierBoot() bool {
	now := ThisNode()
	return differs(n.Boot, now.Boot) || n.NodeNetns == now.NodeNetns && differs(n.Cookie, now.Cookie)
}

// IsElsewhere reports whether the rules are in another network namespace than this process.
func (n Node) IsElsewhere() bool {
	return !n.IsEarlierBoot() && differs(n.NodeNetns, ThisNode().NodeNetns)
}

// HasUplink reports whether this network namespace has an interface other than loopback that is up, as any node has.
func HasUplink() bool {
	links, _ := net.Interfaces()
	return slices.ContainsFunc(links, func(link net.Interface) bool {
		return link.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp
	})
}

// Uptime is the time since the node booted.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel that Go runs on has this clock
	return time.Duration(now.Nano())
}
