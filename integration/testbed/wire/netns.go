// Package wire makes namespaces and links, and sends packets, for tests that do
// so thousands of times. It starts no process and does not wait out a silence.
// Use it only on a testbed node.
package wire

import (
	"os"
	"runtime"
	"testing"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"golang.org/x/sys/unix"
)

// Netns is a network namespace.
type Netns struct {
	// Path is where it is mounted, until Unmount.
	Path string

	t       testing.TB
	handle  ns.NetNS
	sockets []int
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Open returns a namespace that exists.
func Open(t testing.TB, path string) *Netns {
	t.Helper()
	handle, err := ns.GetNS(path)
	must(t, err)
	return &Netns{Path: path, t: t, handle: handle}
}

// NewNetns makes a namespace whose loopback is up, and whose IPv6 addresses are usable at once.
func NewNetns(t testing.TB, path string) *Netns {
	t.Helper()
	must(t, os.WriteFile(path, nil, 0o444))
	onOwnThread(t, func() {
		must(t, unix.Unshare(unix.CLONE_NEWNET))
		must(t, unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""))
	})
	n := Open(t, path)
	n.Sysctl("net.ipv6.conf.default.accept_dad", "0")
	n.Do(func() { n.configure("lo") })
	return n
}

// onOwnThread lets f change its thread's network namespace, and changes it back.
func onOwnThread(t testing.TB, f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	origin, err := ns.GetCurrentNS()
	must(t, err)
	defer origin.Close()
	defer func() { must(t, origin.Set()) }()
	f()
}

// Do calls f in the namespace. Sockets that f opens, and programs that it starts, stay there.
func (n *Netns) Do(f func()) {
	onOwnThread(n.t, func() {
		must(n.t, n.handle.Set())
		f()
	})
}

// Sysctl sets one of the namespace's own settings, those below "net".
func (n *Netns) Sysctl(name, value string) {
	n.Do(func() {
		_, err := sysctl.Sysctl(name, value)
		must(n.t, err)
	})
}

// Unmount takes the path away. The namespace lives on, as it does while a process is in it.
func (n *Netns) Unmount() {
	if unix.Unmount(n.Path, unix.MNT_DETACH) == nil { // else it was done before
		must(n.t, os.Remove(n.Path))
	}
}

// Close ends the namespace and its servers.
func (n *Netns) Close() {
	n.Unmount()
	for _, socket := range n.sockets {
		unix.Close(socket)
	}
	must(n.t, n.handle.Close())
}
