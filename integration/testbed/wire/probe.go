package wire

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Probe is one question, over "tcp" or "udp".
type Probe struct {
	Protocol string
	To       netip.AddrPort
	// SourcePort, below 10000, makes several UDP probes one flow. With zero, each starts its own.
	SourcePort int
}

func (p Probe) String() string {
	if p.SourcePort != 0 {
		return fmt.Sprintf("%s/%s from port %d", p.To, p.Protocol, p.SourcePort)
	}
	return fmt.Sprintf("%s/%s", p.To, p.Protocol)
}

// Outcome is what became of a probe.
type Outcome struct {
	// Server is empty if the probe reached none.
	Server string
	// At and From are its addresses as the server saw them.
	At   netip.AddrPort
	From netip.Addr
	// Answered is true if the reply came back.
	Answered bool
}

func (o Outcome) String() string {
	switch {
	case o.Server == "":
		return "reached nobody"
	case !o.Answered:
		return fmt.Sprintf("reached %s at %s from %s, whose reply was lost", o.Server, o.At, o.From)
	}
	return fmt.Sprintf("was answered by %s at %s, seen from %s", o.Server, o.At, o.From)
}

// Prober plays both the client and every server, on the caller's goroutine.
//
// The kernel carries a packet over veths and bridges before the call that sent
// it returns, unless it is very busy. So a probe needs no wait, and a test waits
// only to confirm a silence that would fail it.
type Prober struct {
	t       testing.TB
	epoll   int
	servers map[int32]server
	// Sent counts the probes.
	Sent int
}

type server struct {
	name, protocol string
	port           uint16
}

// NewProber returns one with no server.
func NewProber(t testing.TB) *Prober {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	must(t, err)
	t.Cleanup(func() { unix.Close(epoll) })
	return &Prober{t: t, epoll: epoll, servers: map[int32]server{}}
}

// socket serves both families.
func (p *Prober) socket(protocol string, port int) int {
	kind := map[string]int{"tcp": unix.SOCK_STREAM, "udp": unix.SOCK_DGRAM}[protocol]
	fd, err := unix.Socket(unix.AF_INET6, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(p.t, err)
	must(p.t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	must(p.t, unix.Bind(fd, &unix.SockaddrInet6{Port: port}))
	return fd
}

// Serve answers TCP and UDP on the ports, until the namespace is closed.
func (p *Prober) Serve(n *Netns, name string, ports ...int) {
	n.Do(func() {
		for _, port := range ports {
			stream, packets := p.socket("tcp", port), p.socket("udp", port)
			must(p.t, unix.SetsockoptInt(stream, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 1))
			must(p.t, unix.Listen(stream, 8))
			must(p.t, unix.SetsockoptInt(packets, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1))
			for protocol, fd := range map[string]int{"tcp": stream, "udp": packets} {
				must(p.t, unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}))
				p.servers[int32(fd)] = server{name, protocol, uint16(port)}
				n.sockets = append(n.sockets, fd)
			}
		}
	})
}

// Send sends a probe from the caller's namespace. It returns at the answer, at
// a refusal, or once it has waited that long.
func (p *Prober) Send(probe Probe, wait time.Duration) (outcome Outcome) {
	p.Sent++
	question := []byte(strconv.Itoa(p.Sent))
	// Ports are taken in turn, since one that the kernel picked could meet an earlier probe's flow.
	fd := p.socket(probe.Protocol, cmp.Or(probe.SourcePort, 10000+p.Sent%50000))
	defer unix.Close(fd)
	must(p.t, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	err := unix.Connect(fd, &unix.SockaddrInet6{Addr: probe.To.Addr().As16(), Port: int(probe.To.Port())})
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return outcome
	}
	asked, reply := false, make([]byte, 16)
	for deadline := time.Now().Add(wait); ; time.Sleep(time.Millisecond) {
		if !asked {
			_, err = unix.SendmsgN(fd, question, nil, nil, unix.MSG_NOSIGNAL)
			asked = err == nil
		}
		if asked {
			outcome = cmp.Or(p.answerAll(question), outcome)
			var size int
			size, err = unix.Read(fd, reply)
			outcome.Answered = err == nil && bytes.Equal(reply[:size], question)
		}
		if outcome.Answered || err != nil && !errors.Is(err, unix.EAGAIN) || !time.Now().Before(deadline) {
			return outcome
		}
	}
}

// answerAll empties every server's queue, and returns where the question turned up.
func (p *Prober) answerAll(question []byte) (outcome Outcome) {
	for events := make([]unix.EpollEvent, 1); ; {
		if count, _ := unix.EpollWait(p.epoll, events, 0); count < 1 {
			return outcome
		}
		s, answer := p.servers[events[0].Fd], answerStream
		if s.protocol == "udp" {
			answer = answerPacket
		}
		heard := make([]byte, 16)
		if size, at, from := answer(int(events[0].Fd), heard, question); bytes.Equal(heard[:size], question) {
			outcome = Outcome{Server: s.name, At: netip.AddrPortFrom(at, s.port), From: from}
		}
	}
}

// answerStream and answerPacket ignore errors, which the client sees as a lost reply.
func answerStream(listener int, heard, question []byte) (size int, at, from netip.Addr) {
	fd, peer, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return 0, at, from
	}
	defer unix.Close(fd)
	if size, _ = unix.Read(fd, heard); size < 1 || !bytes.Equal(heard[:size], question) {
		return 0, at, from
	}
	local, _ := unix.Getsockname(fd)
	_ = unix.Sendmsg(fd, question, nil, nil, unix.MSG_NOSIGNAL)
	return size, addressOf(local), addressOf(peer)
}

// answerPacket replies from the address that was asked. It leaves an earlier
// probe unanswered, because a reply whose flow is gone would begin another.
func answerPacket(fd int, heard, question []byte) (size int, at, from netip.Addr) {
	control := make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	size, _, _, peer, err := unix.Recvmsg(fd, heard, control, 0)
	if err != nil || !bytes.Equal(heard[:size], question) {
		return 0, at, from
	}
	asked := [16]byte(control[unix.CmsgLen(0):])
	_ = unix.Sendmsg(fd, question, unix.PktInfo6(&unix.Inet6Pktinfo{Addr: asked}), peer, 0)
	return size, netip.AddrFrom16(asked).Unmap(), addressOf(peer)
}

func addressOf(socket unix.Sockaddr) netip.Addr {
	return netip.AddrFrom16(socket.(*unix.SockaddrInet6).Addr).Unmap()
}
