package traffic

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// connect opens a connection from port 900 of the client through host port 8080 to an echo server in the pod.
func connect(n *Node, pod *Pod) (client net.Conn) {
	n.Helper()
	var server net.Listener
	n.Must(pod.Do(func() (err error) {
		server, err = net.Listen("tcp4", ":7")
		return err
	}))
	go func() {
		if conn, err := server.Accept(); err == nil {
			_, _ = io.Copy(conn, conn) // the client sees what comes of it
		}
	}()
	n.Must(n.Client.Do(func() (err error) {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{Port: 900}, Timeout: time.Minute}
		client, err = dialer.Dial("tcp4", NodeV4+":8080")
		return err
	}))
	n.Must(echo(client))
	return client
}

func echo(conn net.Conn) error {
	if _, err := conn.Write([]byte("?")); err != nil {
		return err
	}
	_ = conn.SetReadDeadline(time.Now().Add(20 * time.Second))
	_, err := conn.Read(make([]byte, 1))
	return err
}

var toEcho = Map(8080, 7)

func TestTeardownResetsAConnectionAndItsClientThenReachesThePortsNextPod(t *testing.T) {
	for name, end := range map[string]func(*Node, *Pod){
		"DEL":                func(n *Node, old *Pod) { n.Del(old, toEcho); old.Kill() },
		"DEL after a reload": func(n *Node, old *Pod) { n.ReloadFirewall(); n.Del(old); old.Kill() },
		"lost DEL":           func(_ *Node, old *Pod) { old.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				old := n.Pod("old")
				n.Add(old, toEcho)
				client := connect(n, old)
				end(n, old)
				n.Add(n.Successor("private", old, 7))
				n.Lacks(n.Sh("conntrack -L -p tcp"), "sport=900 ")
				n.Add(n.Pod("next"), web)

				Equal(n, "the connection is reset", errors.Is(echo(client), syscall.ECONNRESET), true)
				client.Close()
				n.Client.Expect(TCP(8080).From(900), "next:80")
			})
		})
	}
}

func TestRunningPodKeepsItsConnections(t *testing.T) {
	const delayedAck = 300 * time.Millisecond // one that came while the node has no NAT would be answered with a reset
	Each(t, func(n *Node) {
		pod, newer := n.Pod("a"), n.Pod("newer")
		n.Add(pod, toEcho)
		client := connect(n, pod)
		for name, step := range map[string]func(){
			"a repeated ADD": func() { n.Add(pod, toEcho) },
			"a repair":       func() { time.Sleep(delayedAck); n.ReloadFirewall(); repair(n) },
			"a newer pod":    func() { n.Add(newer, web); n.Must(echo(client)); n.Del(newer, web) },
		} {
			step()
			Equal(n, "the connection after "+name, echo(client), nil)
		}
	})
}

func TestDelSparesOtherConnectionsToItsPortAndToItsAddress(t *testing.T) {
	Run(t, func(n *Node) {
		pod, other := n.Pod("a", 80, 81), n.Pod("other")
		n.Sh("iptables -t nat -A PREROUTING -d " + NodeSecondV4 + " -p tcp --dport 8080 -j DNAT --to " + other.IPv4 + ":80")
		n.Add(pod, web, DualStack)
		n.Client.Expect(TCP(8080).From(901), "a:80")
		n.Client.Expect(TCP(8080).At(NodeV6).From(902), "a:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4).From(903), "other:80")
		n.Self.Expect(TCP(80).At(pod.IPv4).From(904), "a:80")

		n.Del(pod, web, DualStack)

		flows := n.Sh("conntrack -L -p tcp -f ipv4; conntrack -L -p tcp -f ipv6")
		n.Lacks(flows, "sport=901 ", "sport=902 ")
		n.Contains(flows, "sport=903 ", "sport=904 ")
	})
}
