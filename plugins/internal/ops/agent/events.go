package agent

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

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

// add leaves out what is no Kubernetes pod.
func (p portsByPod) add(rows []inventory.Row) portsByPod {
	for _, row := range rows {
		port := fmt.Sprintf("%d/%s", row.HostPort, row.Protocol)
		if row.Count > 1 {
			port = fmt.Sprintf("%d-%d/%s", row.HostPort, int(row.HostPort)+row.Count-1, row.Protocol)
		}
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
	e.deadPorts, e.warnedAt = portsByPod{}, map[string]time.Time{}

	for _, finding := range report.Findings {
		warn := func(object corev1.ObjectReference, reason, prefix string) {
			key := fmt.Sprint(object, prefix, keyOf(finding))
			e.warnedAt[key] = warnedAt[key]
			if time.Since(warnedAt[key]) >= repeatInterval {
				e.warnedAt[key] = time.Now()
				e.findings.Event(&object, corev1.EventTypeWarning, reason, prefix+describe(finding))
			}
		}
		switch {
		case finding.Severity != doctor.Error:
		case finding.Code == doctor.PendingTeardown:
			warn(e.node, teardownPending, "")
		default:
			pods := portsByPod{}.add(finding.Ports)
			if len(pods) != 1 {
				warn(e.node, hostPortsUnhealthy, "")
			}
			for pod, ports := range pods {
				warn(pod, hostPortDead, "Host port "+inventory.Some(ports)+" is dead: ")
			}
			e.deadPorts.add(finding.Ports)
		}
	}

	// A finding also goes when its pod is deleted, or when the rules cannot be read.
	liveRows := slices.DeleteFunc(report.Rows, func(row inventory.Row) bool { return row.State != inventory.Live })
	served := portsByPod{}.add(liveRows)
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
