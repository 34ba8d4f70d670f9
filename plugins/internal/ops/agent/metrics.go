package agent

import (
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	dto "github.com/prometheus/client_model/go"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

// The values of the label "outcome".
const (
	success = "success"
	failure = "failure"
)

var (
	verbs  = []plugin.Verb{plugin.Add, plugin.Del, plugin.Check, plugin.GC, plugin.Status}
	stores = []hostport.Store{hostport.Legacy, hostport.IptablesNFT, hostport.Nftables}
)

// metrics has no label that names a pod, a container or a port.
type metrics struct {
	registry *prometheus.Registry

	// mutex keeps a scrape from seeing gauges that are half replaced.
	mutex sync.Mutex
	// pendingSince has the time at which each pending teardown began; zero if that is not known.
	pendingSince []time.Time

	mappings, findings                                      *prometheus.GaugeVec
	pending, installed, repairBackingOff, installBackingOff prometheus.Gauge
	operations, repairs                                     *prometheus.CounterVec
	durations                                               *prometheus.HistogramVec
	passes                                                  prometheus.Counter
}

func newMetrics() *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(prometheus.WrapRegistererWithPrefix("portmap_shim_", m.registry))
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}

	gauge("build_info", "The agent's release.", "version").WithLabelValues(plugin.CurrentRelease().Version).Set(1)
	m.installed = gauge("installed", "Whether the node's networks map their ports through portmap-shim.").WithLabelValues()
	m.mappings = gauge("mappings", "Host ports, as portmap-shim list shows them.", "state", "store")
	m.findings = gauge("findings", "Findings of portmap-shim doctor.", "code", "severity")
	backingOff := gauge("backing_off", "Whether another program keeps undoing this work.", "work")
	m.repairBackingOff, m.installBackingOff = backingOff.WithLabelValues("repair"), backingOff.WithLabelValues("install")
	m.pending = gauge("pending_teardowns", "DELs that reported success and have not cleaned up yet.").WithLabelValues()
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "oldest_pending_teardown_seconds", Help: "The age of the oldest pending teardown; 0 with none.",
	}, m.oldestPendingAge)
	m.passes = counter("passes_total", "Times that the agent has compared the rules with the pods.").WithLabelValues()
	m.repairs = counter("repairs_total", "The agent's repair actions.", "action", "outcome")
	m.operations = counter("operations_total", "Calls from the runtime. A DEL that could not clean up is a failure.",
		"verb", "outcome", "cause")
	m.durations = with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "operation_duration_seconds", Help: "The time that calls from the runtime took.",
		Buckets: []float64{.0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60},
	}, []string{"verb"})
	m.startAtZero()
	return m
}

// startAtZero lets increase() see the first event of each kind.
func (m *metrics) startAtZero() {
	for _, verb := range verbs {
		m.durations.WithLabelValues(string(verb))
		m.operations.WithLabelValues(string(verb), success, "")
		for _, kind := range cause.Kinds() {
			m.operations.WithLabelValues(string(verb), failure, string(kind))
		}
	}
	for _, kind := range []repair.Kind{repair.Finish, repair.Remove, repair.Restore, repair.Discard} {
		m.repairs.WithLabelValues(string(kind), success)
		m.repairs.WithLabelValues(string(kind), failure)
	}
}

// Gather implements prometheus.Gatherer.
func (m *metrics) Gather() ([]*dto.MetricFamily, error) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.registry.Gather()
}

// oldestPendingAge is called by Gather.
func (m *metrics) oldestPendingAge() (seconds float64) {
	for _, since := range m.pendingSince {
		if !since.IsZero() {
			seconds = max(seconds, time.Since(since).Seconds())
		}
	}
	return seconds
}

func (m *metrics) setInventory(inv *inventory.Inventory) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.mappings.Reset()
	for _, state := range inventory.StateNames {
		for _, store := range stores {
			m.mappings.WithLabelValues(state, string(store))
		}
	}
	for _, row := range inv.Rows() {
		m.mappings.WithLabelValues(string(row.State), string(row.Store)).Add(float64(row.Count))
	}

	m.pendingSince = nil
	for _, a := range inv.Attachments {
		if a.Pending != nil && (!a.Busy || a.Pending.Value.Attempts > 0) {
			m.pendingSince = append(m.pendingSince, a.Pending.Value.Since)
		}
	}
	for _, teardown := range inv.Wrapped {
		m.pendingSince = append(m.pendingSince, teardown.Value.Since)
	}
	m.pending.Set(float64(len(m.pendingSince)))
}

func (m *metrics) setFindings(findings []doctor.Finding) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.findings.Reset()
	for _, finding := range findings {
		m.findings.WithLabelValues(string(finding.Code), string(finding.Severity)).Inc()
	}
}

// countOperation keeps the labels to known values, whatever another release of the plugin writes.
func (m *metrics) countOperation(operation logging.Operation) {
	if !slices.Contains(verbs, plugin.Verb(operation.Verb)) {
		return
	}
	if operation.Cause != "" && !slices.Contains(cause.Kinds(), operation.Cause) {
		operation.Cause = cause.Unknown
	}
	m.operations.WithLabelValues(operation.Verb, outcome(operation.Cause == ""), string(operation.Cause)).Inc()
	m.durations.WithLabelValues(operation.Verb).Observe(operation.Took.Seconds())
}

func outcome(succeeded bool) string {
	if succeeded {
		return success
	}
	return failure
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
