//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestContainerdPodsLoseNothingFromStockToShimAndBack(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		c := h.startContainerd()
		elder := c.runPod("elder", testbed.Map(8080, 80), testbed.Map(8080, 80).UDP())
		fromStock := c.runPod("from-stock", testbed.Map(8081, 80), testbed.Map(8081, 80).UDP())
		stopUsingElder := h.keepUsing(8080, "elder:80")

		h.install()
		fromShim := c.runPod("from-shim", testbed.Map(8082, 80), testbed.Map(8082, 80).UDP())
		testbed.Equal(h.Node, "portmap-shim added the new pod", h.shimServed(testbed.Add, fromShim), true)
		stopUsingFromShim := h.keepUsing(8082, "from-shim:80")
		c.removePod(fromStock)
		testbed.Equal(h.Node, "portmap-shim removed stock's pod", h.shimServed(testbed.Del, fromStock), true)
		h.Lacks(h.Rules(), fromStock, "8081")

		h.uninstall()
		testbed.Equal(h.Node, "the conflist", h.read(conflistFile), conflist(stock))
		last := c.runPod("last", testbed.Map(8081, 80))
		stopUsingFromShim()
		c.removePod(fromShim)
		testbed.Equal(h.Node, "portmap-shim, not stock, removed its pod", h.shimServed(testbed.Del, fromShim), false)
		h.Lacks(h.Rules(), fromShim, "8082")

		stopUsingElder()
		c.removePod(elder)
		c.removePod(last)
		h.expectNoPodLeft()
	})
}

// podman gives DEL the configuration that ADD had, which names the same plugins before and after an install.
func TestPodmanRemovesEachContainerThroughThePluginsThatAreInPlace(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		h.WriteFile(conflistFile, withWholeChain(conflist(stock)), 0o644)
		p := h.setUpPodman()
		fromStock := p.run("from-stock", 8080)

		h.install()
		fromShim := p.run("from-shim", 8081)
		p.do("rm", "--force", fromStock)
		testbed.Equal(h.Node, "portmap-shim removed stock's container", h.shimServed(testbed.Del, fromStock), true)

		h.uninstall()
		h.Client.Expect(testbed.TCP(8081), "from-shim:80")
		p.do("rm", "--force", fromShim)
		testbed.Equal(h.Node, "portmap-shim, not stock, removed its container", h.shimServed(testbed.Del, fromShim), false)
		h.expectNoPodLeft()
	})
}

// keepUsing talks over one open connection to a host port and makes new ones, TCP
// and UDP, until stop is called. Any failure fails the story.
func (h host) keepUsing(port int, answer string) (stop func()) {
	h.Helper()
	var open net.Conn
	h.Must(h.Client.Do(func() (err error) {
		open, err = net.Dial("tcp", net.JoinHostPort(testbed.NodeV4, strconv.Itoa(port)))
		return err
	}))
	h.Must(hear(open, answer))

	ctx, cancel := context.WithCancel(h.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer open.Close()
		for round, more := 0, true; more && !h.Failed(); round++ {
			more = ctx.Err() == nil // so the last round begins after the call of stop
			word := fmt.Sprint("round ", round)
			fmt.Fprint(open, word)
			if err := hear(open, word); err != nil {
				h.Errorf("the open connection to port %d: %v", port, err)
			}
			h.Client.Expect(testbed.TCP(port), answer)
			// Unlike a SYN, this is not sent again, so it shows the shortest gap.
			h.Client.Expect(testbed.UDP(port), answer)
			time.Sleep(5 * time.Millisecond)
		}
	}()
	stop = func() { cancel(); <-done }
	h.Cleanup(stop)
	return stop
}

func hear(conn net.Conn, want string) error {
	_ = conn.SetDeadline(time.Now().Add(patience))
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if string(got) != want {
		return fmt.Errorf("heard %q, want %q", got, want)
	}
	return nil
}
