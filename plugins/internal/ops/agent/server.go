package agent

import (
	"cmp"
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
	maxConnections = 128
	maxScrapes     = 4
	requestTimeout = 5 * time.Second
	maxHeaderBytes = 8 << 10
)

// serve answers until ctx ends. The agent's work matters more than its listener,
// so it waits for an address that another agent has, or that the node has not yet.
func (a *agent) serve(ctx context.Context) {
	mux := http.NewServeMux()
	scrapes := promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, DisableCompression: true}
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics, scrapes))
	mux.HandleFunc("GET /healthz", answerOK) // an agent that is stuck exits
	mux.HandleFunc("GET /readyz", a.answerReady)
	server := &http.Server{
		Handler:        mux,
		ReadTimeout:    requestTimeout,
		WriteTimeout:   requestTimeout,
		MaxHeaderBytes: maxHeaderBytes,
	}
	server.SetKeepAlivesEnabled(false)
	context.AfterFunc(ctx, func() { server.Close() })
	var failures logDeduper
	for ctx.Err() == nil {
		listener, err := net.Listen("tcp", a.listen)
		if err == nil {
			a.log.Info("serving /metrics, /healthz and /readyz on " + listener.Addr().String())
			err = server.Serve(netutil.LimitListener(listener, maxConnections))
		}
		if ctx.Err() == nil && failures.isNew(err.Error()) {
			a.log.WithError(err).Warn("cannot serve metrics and probes; trying again every second")
		}
		failures.nextRound()
		sleep(ctx, time.Second)
	}
}

func (a *agent) answerReady(w http.ResponseWriter, request *http.Request) {
	if reason := cmp.Or(*a.rulesUnready.Load(), *a.installUnready.Load()); reason != "" {
		http.Error(w, reason, http.StatusServiceUnavailable)
		return
	}
	answerOK(w, request)
}

func answerOK(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") }
