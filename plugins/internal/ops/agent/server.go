package agent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
)

// These bound what strangers on the node's network can make the agent spend.
const (
	mostConnections = 128
	mostScrapes     = 4
	requestTimeout  = 5 * time.Second
	longestHeader   = 8 << 10
)

// serve answers until ctx ends. The agent's work matters more than its listener,
// so it waits for an address that another agent has, or that the node has not yet.
func (a *agent) serve(ctx context.Context) {
	server := &http.Server{Handler: a.routes(), ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, MaxHeaderBytes: longestHeader}
	server.SetKeepAlivesEnabled(false)
	context.AfterFunc(ctx, func() { server.Close() })
	var said repeats
	for {
		listener, err := net.Listen("tcp", a.listen)
		if err == nil {
			a.log.Info("serving /metrics, /healthz and /readyz on " + listener.Addr().String())
			err = server.Serve(netutil.LimitListener(listener, mostConnections))
		}
		if ctx.Err() == nil && said.isNew(err.Error()) {
			a.log.WithError(err).Warn("cannot serve metrics and probes; trying again every second")
		}
		said.nextRound()
		if !sleep(ctx, time.Second) {
			return
		}
	}
}

func (a *agent) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics, promhttp.HandlerOpts{MaxRequestsInFlight: mostScrapes, DisableCompression: true}))
	mux.Handle("GET /healthz", probe(a.repairs.whyUnhealthy, a.installs.whyUnhealthy))
	mux.Handle("GET /readyz", probe(a.repairs.whyUnready, a.installs.whyUnready))
	return mux
}

// probe succeeds unless a check gives a reason.
func probe(checks ...func() string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for _, whyNot := range checks {
			if reason := whyNot(); reason != "" {
				http.Error(w, reason, http.StatusServiceUnavailable)
				return
			}
		}
		fmt.Fprintln(w, "ok")
	}
}
