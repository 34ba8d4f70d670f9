//go:build matrix

package kernel

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestSCTPReachesThePodInBothFamilies(t *testing.T) {
	eachFresh(t, func(n *Node) {
		web := n.Pod("web")
		serveSCTP(n, web, web.IPv4)
		serveSCTP(n, web, web.IPv6)
		n.Add(web, DualStack, Port{Host: 8080, Container: 80, Protocol: "sctp"})

		Equal(n, "the answer over IPv4", askSCTP(n, ClientV4, NodeV4), "web")
		Equal(n, "the answer over IPv6", askSCTP(n, ClientV6, NodeV6), "web")
		n.Client.Expect(TCP(8080), Nobody)
		n.Command("explain", "8080/sctp").OK()

		n.Del(web)
		Equal(n, "the answer after DEL", askSCTP(n, ClientV4, NodeV4), Nobody)
	})
}

func sockaddr(address string, port int) (family int, at unix.Sockaddr) {
	ip := netip.MustParseAddr(address)
	if ip.Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: ip.As16(), Port: port}
}

// sctpSocket is bound to one address, so that it offers its peer no path around the NAT.
func sctpSocket(n *Node, place Place, address string, port int) (fd int) {
	n.Helper()
	family, at := sockaddr(address, port)
	n.Must(place.Do(func() (err error) {
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	}))
	n.Must(unix.Bind(fd, at))
	return fd
}

// serveSCTP answers on port 80 with the pod's name.
func serveSCTP(n *Node, pod *Pod, address string) {
	n.Helper()
	fd := sctpSocket(n, pod.Place, address, 80)
	file := os.NewFile(uintptr(fd), "sctp")
	defer file.Close()
	n.Must(unix.Listen(fd, 8))
	listener, err := net.FileListener(file)
	n.Must(err)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = io.WriteString(conn, pod.Name)
			conn.Close()
		}
	}()
}

// askSCTP returns what the client reads from port 8080.
func askSCTP(n *Node, from, to string) string {
	n.Helper()
	fd := sctpSocket(n, n.Client, from, 0)
	_, at := sockaddr(to, 8080)
	err := unix.Connect(fd, at)
	conn := os.NewFile(uintptr(fd), "sctp")
	defer conn.Close()
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return Nobody
	}
	n.Must(conn.SetDeadline(time.Now().Add(5 * time.Second)))
	answer := make([]byte, 64)
	size, _ := conn.Read(answer)
	return string(answer[:size])
}
