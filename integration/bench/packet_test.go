package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// sink is a pod that counts what reaches it and answers nothing, so that no reply is timed.
func (b *bench) sink() *testbed.Pod {
	pod := b.Pod("sink")
	// Each hop learns its neighbour's address now, and not during a timed packet.
	b.Self.Expect(testbed.TCP(80).At(pod.IPv4), "sink:80")
	b.Client.Expect(testbed.TCP(80), testbed.Nobody)
	b.Sh(`ip netns exec sink nft 'add table ip sink; add counter ip sink seen
		add chain ip sink input { type filter hook input priority 0; }; add rule ip sink input counter name seen drop'`)
	return pod
}

// firstPacketCost is the median time that connect takes to send a SYN. The kernel
// carries that through the node's rules to the pod before the call returns.
func (b *bench) firstPacketCost(sink *testbed.Pod, port testbed.Port) time.Duration {
	to := &unix.SockaddrInet4{Addr: netip.MustParseAddr(testbed.NodeV4).As4(), Port: port.Host}
	costs := make([]time.Duration, b.size(300, 3))
	b.Sh("conntrack -F") // a flow that is known skips the rules
	b.Must(b.Client.Do(func() error {
		for i := range costs {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			began := time.Now()
			err = unix.Connect(fd, to)
			costs[i] = time.Since(began)
			unix.Close(fd)
			if !errors.Is(err, unix.EINPROGRESS) {
				return fmt.Errorf("connect to port %d did not stay unanswered: %w", port.Host, err)
			}
		}
		return nil
	}))
	_, counter, _ := strings.Cut(b.Sh("ip netns exec "+sink.Name+" nft reset counter ip sink seen"), "packets ")
	var arrived int
	if _, err := fmt.Sscan(counter, &arrived); err != nil || arrived < len(costs) {
		b.Fatalf("of %d packets to port %d, the pod counted %s", len(costs), port.Host, counter)
	}
	return median(costs)
}
