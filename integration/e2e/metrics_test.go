//go:build e2e

package e2e

import (
	"context"
	"io"
	"net"
	"net/http"
	"regexp"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// askAgent returns the page that the agent's listener gives a place; empty if it does not answer.
func askAgent(from testbed.Place, address, path string) (status int, page string) {
	dial := func(ctx context.Context, network, at string) (conn net.Conn, err error) {
		err = from.Do(func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, network, at)
			return err
		})
		return conn, err
	}
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, Timeout: patience}
	reply, err := client.Get("http://" + address + ":9651" + path)
	if err != nil {
		return 0, ""
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	return reply.StatusCode, string(text)
}

// awaitSample waits until a line of /metrics, after the prefix that all have, matches the pattern.
func (h host) awaitSample(from testbed.Place, address, pattern string) {
	h.Helper()
	sample := regexp.MustCompile(`(?m)^portmap_shim_` + pattern + `$`)
	h.await("the sample "+pattern, func() bool {
		_, page := askAgent(from, address, "/metrics")
		return sample.MatchString(page)
	})
}
