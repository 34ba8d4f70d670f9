package agent

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/kubeapi"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

// eventLog has a line for each event.
type eventLog struct {
	record.EventRecorder
	lines []string
}

func (l *eventLog) Event(object runtime.Object, kind, reason, message string) {
	l.lines = append(l.lines, fmt.Sprintf("%s %s %s: %s", object.(*corev1.ObjectReference).UID, kind, reason, message))
}

func (l *eventLog) expect(t *testing.T, want ...string) {
	t.Helper()
	if difference := cmp.Diff(want, slices.Sorted(slices.Values(l.lines))); difference != "" {
		t.Errorf("events (-want +got):\n%s", difference)
	}
	l.lines = nil
}

func loggedEvents() (*events, *eventLog) {
	log := new(eventLog)
	return &events{node: corev1.ObjectReference{UID: "node"}, findings: log, repairs: log}, log
}

func livePort(pod string, port uint16) inventory.Row {
	owner := inventory.Owner{Pod: "shop/" + pod, PodUID: pod}
	return inventory.Row{Owner: owner, HostPort: port, Protocol: hostport.TCP, Count: 1, State: inventory.Live}
}

func errorAbout(code doctor.Code, evidence string, ports ...inventory.Row) doctor.Finding {
	return doctor.Finding{Code: code, Severity: doctor.Error, Evidence: evidence, Remedy: "fix it", Ports: ports}
}

func reportOf(rows []inventory.Row, findings ...doctor.Finding) doctor.Report {
	return doctor.Report{Rows: rows, Findings: findings}
}

func TestAPodHearsOnceOfEachPortThatDiesAndComesBack(t *testing.T) {
	e, log := loggedEvents()
	web, admin := livePort("a", 80), livePort("a", 81)
	rows := []inventory.Row{web, admin}

	e.report(reportOf(rows, errorAbout(doctor.ForwardDrop, "dropped", web, web), errorAbout(doctor.ForwardDrop, "too", admin)))
	log.expect(t, "a Warning HostPortDead: Host port 80/tcp; 81/tcp is dead: forward-drop: dropped. Remedy: fix it")
	e.report(reportOf(rows, errorAbout(doctor.ForwardDrop, "dropped", web, web), errorAbout(doctor.ForwardDrop, "too", admin)))
	e.rulesRestored(repair.Action{Owner: web.Owner})
	log.expect(t)

	e.report(reportOf(rows, errorAbout(doctor.Unreachable, "no route", admin)))
	log.expect(t,
		"a Normal HostPortRestored: Host port 80/tcp is back",
		"a Warning HostPortDead: Host port 81/tcp is dead: unreachable: no route. Remedy: fix it")
	e.report(reportOf(rows))
	log.expect(t, "a Normal HostPortRestored: Host port 81/tcp is back")

	e.rulesRestored(repair.Action{Owner: web.Owner, What: "the rules for 80/tcp", Why: "they were missing"})
	e.rulesRestored(repair.Action{Owner: inventory.Owner{Container: "of-podman"}})
	log.expect(t, "a Normal HostPortRestored: Restored the rules for 80/tcp: they were missing")
}

func TestTroubleOfSeveralPodsIsOnTheNodeTooAndADeletedPodIsNotRestored(t *testing.T) {
	e, log := loggedEvents()
	stays, goes := livePort("a", 80), livePort("b", 81)
	e.report(reportOf([]inventory.Row{stays, goes},
		errorAbout(doctor.ForwardingOff, "off", stays), errorAbout(doctor.ForwardingOff, "off for b", goes)))
	log.expect(t,
		"a Warning HostPortDead: Host port 80/tcp is dead: forwarding-off: off. Remedy: fix it",
		"b Warning HostPortDead: Host port 81/tcp is dead: forwarding-off: off for b. Remedy: fix it",
		"node Warning HostPortsUnhealthy: forwarding-off: off. Remedy: fix it")
	e.report(reportOf([]inventory.Row{stays}))
	log.expect(t, "a Normal HostPortRestored: Host port 80/tcp is back")
}

func TestALastingErrorIsRepeatedBeforeItsEventExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, log := loggedEvents()
		pending := func(age string, attempt int) doctor.Report {
			evidence := fmt.Sprintf("pod shop/a is pending for %s; attempt %d failed", age, attempt)
			warning := doctor.Finding{Code: doctor.Outdated, Severity: doctor.Warning}
			return reportOf(nil, errorAbout(doctor.PendingTeardown, evidence, livePort("a", 80)), warning)
		}
		const event = "node Warning TeardownPending: pending-teardown: pod shop/a is pending for %s failed. Remedy: fix it"
		e.report(pending("1s", 1))
		log.expect(t, fmt.Sprintf(event, "1s; attempt 1"))
		time.Sleep(repeatInterval / 2)
		e.report(pending("5m1s", 60))
		log.expect(t)
		time.Sleep(repeatInterval / 2)
		e.report(pending("10m1s", 120))
		log.expect(t, fmt.Sprintf(event, "10m1s; attempt 120"))
	})
}

// apiServer answers in place of the network.
type apiServer func(*http.Request) (status int, body string)

func (answer apiServer) RoundTrip(request *http.Request) (*http.Response, error) {
	status, body := answer(request)
	if status == 0 {
		return nil, errors.New("no route to host")
	}
	header := http.Header{"Content-Type": {"application/json"}}
	return &http.Response{StatusCode: status, Header: header, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func (answer apiServer) client(t *testing.T) *rest.RESTClient {
	t.Helper()
	client, err := kubeapi.NewClient(rest.Config{Host: "localhost", Transport: answer})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func quietLog() *logrus.Logger {
	log := logrus.New()
	log.Out = io.Discard
	return log
}

// The clock is synctest's. The bounds are those that the manual gives, with room for chance.
func TestFiveThousandNodesSpreadTheirWrites(t *testing.T) {
	for gap, mostPerSecond := range map[time.Duration]int{eventSpread: 1400, findingsGap: 1800} {
		synctest.Test(t, func(t *testing.T) {
			const nodes, pods = 500, 3 // a tenth of the cluster
			began, seconds := time.Now(), make(chan time.Duration, nodes*pods)
			client := apiServer(func(*http.Request) (int, string) {
				seconds <- time.Since(began) / (5 * time.Second)
				return http.StatusCreated, "{}"
			}).client(t)
			for range nodes {
				go func() {
					sink := eventSink{client: client, log: quietLog(), gap: gap}
					for range pods {
						_, _ = sink.Create(&corev1.Event{ObjectMeta: metav1.ObjectMeta{Namespace: "shop"}})
					}
				}()
			}
			perFiveSeconds := map[time.Duration]int{}
			for range nodes * pods {
				perFiveSeconds[<-seconds]++
			}
			for _, writes := range perFiveSeconds {
				if perSecond := writes * 10 / 5; perSecond > mostPerSecond {
					t.Errorf("with a gap of %s: %d writes a second", gap, perSecond)
				}
			}
			if took := time.Since(began); took > 30*time.Second {
				t.Errorf("with a gap of %s, the last pod heard after %s", gap, took)
			}
		})
	}
}
