package testbed

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
)

// Nobody is the answer when a connection is refused or stays silent.
const Nobody = ""

// How long a client waits. An expected answer is waited for long, so that a
// loaded machine fails no test; an unexpected one has a short time to show up.
const (
	patience = 10 * time.Second
	glance   = 300 * time.Millisecond
)

// Place is a network namespace that can serve and send.
type Place struct {
	node *Node
	// Netns is the namespace's path; empty for the node itself.
	Netns string
}

// Target is where a client sends.
type Target struct {
	Network    string
	Address    string
	Port       int
	SourcePort int
}

// TCP is a TCP port of the node's first LAN address.
func TCP(port int) Target { return Target{Network: "tcp", Address: NodeV4, Port: port} }

// UDP is a UDP port of the node's first LAN address.
func UDP(port int) Target { return Target{Network: "udp", Address: NodeV4, Port: port} }

// At changes the address.
func (t Target) At(address string) Target { t.Address = address; return t }

// From fixes the source port, which makes two UDP questions one flow.
func (t Target) From(port int) Target { t.SourcePort = port; return t }

// Do calls f in the place's network namespace. Sockets that f opens stay there.
func (p Place) Do(f func() error) error {
	if p.Netns == "" {
		return f()
	}
	return ns.WithNetNSPath(p.Netns, func(ns.NetNS) error { return f() })
}

// Serve answers TCP and UDP with text until the story ends. An empty address
// means all of them.
func (p Place) Serve(address string, port int, text string) {
	p.node.Helper()
	at := net.JoinHostPort(address, strconv.Itoa(port))
	p.node.Must(p.Do(func() error {
		stream, err := net.Listen("tcp", at)
		if err != nil {
			return err
		}
		go answerStreams(stream, text)
		packets, err := net.ListenPacket("udp", at)
		if err != nil {
			return err
		}
		go answerPackets(packets, text)
		return nil
	}))
}

func answerStreams(listener net.Listener, text string) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		_, _ = conn.Write(answer(text, conn.RemoteAddr()))
		conn.Close()
	}
}

func answerPackets(conn net.PacketConn, text string) {
	for {
		_, from, err := conn.ReadFrom(make([]byte, 16))
		if err != nil {
			return
		}
		_, _ = conn.WriteTo(answer(text, from), from)
	}
}

func answer(text string, peer net.Addr) []byte {
	return fmt.Appendf(nil, "%s %s", text, netip.MustParseAddrPort(peer.String()).Addr())
}

// Expect fails the story, and lets it go on, unless want answers at the target.
func (p Place) Expect(target Target, want string) {
	p.node.Helper()
	wait := patience
	if want == Nobody {
		wait = glance
	}
	if got, _ := p.Ask(target, wait); got != want {
		p.node.Errorf("%+v from %q: %q answered, want %q", target, p.Netns, got, want)
	}
}

// SeenAs returns the source address that the server behind the target sees.
func (p Place) SeenAs(target Target) string {
	_, source := p.Ask(target, patience)
	return source
}

// Ask returns who answers at the target, and the source address that it saw.
func (p Place) Ask(target Target, wait time.Duration) (who, source string) {
	dialer := net.Dialer{Timeout: wait, LocalAddr: &net.TCPAddr{Port: target.SourcePort}}
	if target.Network == "udp" {
		dialer.LocalAddr = &net.UDPAddr{Port: target.SourcePort}
	}
	var conn net.Conn
	if p.Do(func() (err error) {
		conn, err = dialer.Dial(target.Network, net.JoinHostPort(target.Address, strconv.Itoa(target.Port)))
		return err
	}) != nil {
		return Nobody, ""
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(wait))
	if target.Network == "udp" {
		_, _ = conn.Write([]byte("?"))
	}
	reply := make([]byte, 256)
	size, _ := conn.Read(reply)
	who, source, _ = strings.Cut(string(reply[:size]), " ")
	return who, source
}
