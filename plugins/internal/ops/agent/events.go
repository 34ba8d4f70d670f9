package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

// The reasons of the events.
const (
	hostPortDead       = "HostPortDead"
	hostPortRestored   = "HostPortRestored"
	teardownPending    = "TeardownPending"
	hostPortsUnhealthy = "HostPortsUnhealthy"
)

// repeatInterval keeps a lasting finding in view, since the API server drops an event after an hour.
const repeatInterval = 10 * time.Minute

// events turns findings and repairs into Kubernetes Events. A nil *events records nothing.
type events struct {
	node corev1.ObjectReference
	// Repairs have a slower queue of their own, so that a reload's many events delay no warning.
	findings, repairs record.EventRecorder

	mutex     sync.Mutex
	deadPorts portsByPod
	warnedAt  map[string]time.Time
}

// portsByPod has each pod's ports as text, such as 8080/tcp.
type portsByPod map[corev1.ObjectReference][]string

// with adds rows as append does. It leaves out what is no Kubernetes pod.
func (p portsByPod) with(rows []inventory.Row) portsByPod {
	if p == nil {
		p = portsByPod{}
	}
	for _, row := range rows {
		port := hostport.Span(row.HostPort, row.Count) + "/" + row.Protocol.String()
		if pod, isPod := podOf(row.Owner); isPod && !slices.Contains(p[pod], port) {
			p[pod] = append(p[pod], port)
		}
	}
	return p
}

// podOf includes the UID, by which `kubectl describe pod` finds the events.
func podOf(owner inventory.Owner) (pod corev1.ObjectReference, isPod bool) {
	pod = corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", UID: types.UID(owner.PodUID)}
	pod.Namespace, pod.Name, isPod = strings.Cut(owner.Pod, "/")
	return pod, isPod
}

// report warns of the errors that are new, and tells of the ports that are back.
func (e *events) report(report doctor.Report) {
	if e == nil {
		return
	}
	e.mutex.Lock()
	defer e.mutex.Unlock()
	wasDead, warnedAt := e.deadPorts, e.warnedAt
	e.deadPorts, e.warnedAt = nil, map[string]time.Time{}

	// doctor has a finding for each port. A pod gets one event for all that share a code.
	failures := report.Findings[:report.Count(doctor.Error)] // these come first
	podsByCode := map[doctor.Code]portsByPod{}
	for _, finding := range failures {
		podsByCode[finding.Code] = podsByCode[finding.Code].with(finding.Ports)
	}
	for _, finding := range failures {
		warn := func(object corev1.ObjectReference, reason, prefix, subject string) {
			key := fmt.Sprint(object, finding.Code, prefix, subject)
			e.warnedAt[key] = cmp.Or(e.warnedAt[key], warnedAt[key])
			if time.Since(e.warnedAt[key]) >= repeatInterval {
				e.warnedAt[key] = time.Now()
				e.findings.Event(&object, corev1.EventTypeWarning, reason, prefix+describe(finding))
			}
		}
		pods, allPods := portsByPod{}.with(finding.Ports), podsByCode[finding.Code]
		switch {
		case finding.Code == doctor.PendingTeardown:
			warn(e.node, teardownPending, "", keyOf(finding))
			continue
		case len(pods) == 0:
			warn(e.node, hostPortsUnhealthy, "", keyOf(finding))
		case len(allPods) > 1:
			warn(e.node, hostPortsUnhealthy, "", "")
		}
		for pod := range pods {
			warn(pod, hostPortDead, "Host port "+inventory.Some(allPods[pod])+" is dead: ", "")
		}
		e.deadPorts = e.deadPorts.with(finding.Ports)
	}

	// A finding also goes when its pod is deleted, or when the rules cannot be read.
	liveRows := slices.DeleteFunc(report.Rows, func(row inventory.Row) bool { return row.State != inventory.Live })
	served := portsByPod{}.with(liveRows)
	for pod, ports := range wasDead {
		back := slices.DeleteFunc(ports, func(port string) bool { return slices.Contains(e.deadPorts[pod], port) })
		if len(back) > 0 && served[pod] != nil {
			e.findings.Event(&pod, corev1.EventTypeNormal, hostPortRestored, "Host port "+inventory.Some(back)+" is back")
		}
	}
}

// rulesRestored leaves a pod that has a dead port to report, which knows when that is back.
func (e *events) rulesRestored(action repair.Action) {
	if e == nil {
		return
	}
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if pod, isPod := podOf(action.Owner); isPod && e.deadPorts[pod] == nil {
		e.repairs.Event(&pod, corev1.EventTypeNormal, hostPortRestored, "Restored "+action.What+": "+action.Why)
	}
}
