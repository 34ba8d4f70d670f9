package testbed

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// AgentBinary is the optional daemon.
const AgentBinary = ProductDir + "/portmap-shim-agent"

// awaitLimit is long, so that a loaded machine fails no test.
const awaitLimit = 90 * time.Second

// Agent is a running portmap-shim-agent.
type Agent struct {
	*Process
	// Address is where its listener is expected.
	Address string
	logFile string
}

// StartAgent starts an agent, and returns once its listener answers. Its routine
// pass is put off, so that what it does is its answer to a change.
func (n *Node) StartAgent(flags ...string) *Agent {
	n.Helper()
	a := n.SpawnAgent(append([]string{"--every=1h"}, flags...))
	a.Await("/healthz", func() bool { return a.Probe("/healthz") })
	return a
}

// SpawnAgent starts an agent with just these flags, and does not wait.
func (n *Node) SpawnAgent(flags []string, options ...Option) *Agent {
	n.Helper()
	log, err := os.CreateTemp("/run/testbed", "agent")
	n.Must(err)
	defer log.Close()
	a := &Agent{Address: "127.0.0.1:9651", logFile: log.Name()}
	options = slices.Concat([]Option{Via("sh", "-c", `exec "$@" 2>>"$0"`, a.logFile)}, options)
	a.Process = n.Spawn(append([]string{AgentBinary}, flags...), options...)
	return a
}

// Log returns what the agent has printed so far.
func (a *Agent) Log() string {
	text, _ := os.ReadFile(a.logFile)
	return string(text)
}

// Await ends the story unless a condition comes to hold.
func (a *Agent) Await(what string, holds func() bool) {
	a.node.Helper()
	for deadline := time.Now().Add(awaitLimit); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			a.node.Fatalf("waited in vain for %s; the agent said:\n%s", what, a.Log())
		}
	}
}

// AwaitReady waits until /readyz succeeds.
func (a *Agent) AwaitReady() *Agent {
	a.node.Helper()
	a.Await("/readyz", func() bool { return a.Probe("/readyz") })
	return a
}

// AwaitMetric waits until Metric returns a value.
func (a *Agent) AwaitMetric(want float64, name string, labels ...string) {
	a.node.Helper()
	a.Await(fmt.Sprint(name, labels, " to be ", want), func() bool { return a.Metric(name, labels...) == want })
}

// AwaitAnswer waits until the client gets an answer at the target.
func (a *Agent) AwaitAnswer(target Target, want string) {
	a.node.Helper()
	a.Await(fmt.Sprintf("%q at %+v", want, target), func() bool {
		got, _ := a.node.Client.Ask(target, glance)
		return got == want
	})
}

// Request returns the status and the body of the listener's answer; 0 if there is none.
func (a *Agent) Request(method, path string) (status int, body string) {
	request, err := http.NewRequest(method, "http://"+a.Address+path, nil)
	a.node.Must(err)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	reply, err := client.Do(request)
	if err != nil {
		return 0, ""
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	return reply.StatusCode, string(text)
}

// Probe reports whether a GET succeeds.
func (a *Agent) Probe(path string) bool {
	status, _ := a.Request(http.MethodGet, path)
	return status == http.StatusOK
}

// Metric sums the samples of portmap_shim_NAME that have the labels, such as `state="live"`.
func (a *Agent) Metric(name string, labels ...string) (sum float64) {
	a.node.Helper()
	var page string
	a.Await("/metrics", func() bool {
		var status int
		status, page = a.Request(http.MethodGet, "/metrics")
		return status == http.StatusOK
	})
	for _, sample := range regexp.MustCompile(`(?m)^portmap_shim_`+name+`(\{.*\})? (\S+)$`).FindAllStringSubmatch(page, -1) {
		if !slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(sample[1], label) }) {
			value, err := strconv.ParseFloat(sample[2], 64)
			a.node.Must(err)
			sum += value
		}
	}
	return sum
}

// Stop sends SIGTERM, and waits for the agent to end.
func (a *Agent) Stop() Reply {
	a.node.Must(a.cmd.Process.Signal(syscall.SIGTERM))
	reply := a.Wait()
	reply.Stderr = a.Log()
	return reply
}
