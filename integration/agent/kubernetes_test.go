package agent

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// apiServer stands in for Kubernetes, which `make e2e RUN=Cluster` has for real.
type apiServer struct {
	*testbed.Node
	server *httptest.Server

	mutex     sync.Mutex
	isDeleted bool
	// requests has a line for each, with its body.
	requests []string
}

func startAPIServer(n *testbed.Node) *apiServer {
	s := &apiServer{Node: n}
	s.server = httptest.NewTLSServer(s)
	const secrets = "/run/secrets/kubernetes.io/serviceaccount/"
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.server.Certificate().Raw})
	n.WriteFile(secrets+"ca.crt", string(certificate), 0o644)
	n.WriteFile(secrets+"token", "token", 0o600)
	return s
}

func (s *apiServer) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.requests = append(s.requests, fmt.Sprint(request.Method, " ", request.URL.Path, " ", string(body)))
	w.Header().Set("Content-Type", "application/json")
	switch {
	case json.Valid(body):
		_, _ = w.Write(body)
	case s.isDeleted:
		w.WriteHeader(http.StatusNotFound)
		fmt.Fprint(w, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404}`)
	default:
		fmt.Fprint(w, "{}")
	}
}

func (s *apiServer) setDeleted(isDeleted bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.isDeleted = isDeleted
}

// requestsWith returns those that have all the parts.
func (s *apiServer) requestsWith(parts ...string) []string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.DeleteFunc(slices.Clone(s.requests), func(request string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(request, part) })
	})
}

func (s *apiServer) spawnAgent(flags ...string) *testbed.Agent {
	host, port, _ := net.SplitHostPort(s.server.Listener.Addr().String())
	flags = append(flags, "--node-name=node1", "--daemonset=kube-system/portmap-shim")
	return s.SpawnAgent(flags, testbed.Env("KUBERNETES_SERVICE_HOST", host), testbed.Env("KUBERNETES_SERVICE_PORT", port))
}

// startInstaller returns once the agent has installed the plugin and seen its DaemonSet.
func (s *apiServer) startInstaller() *testbed.Agent {
	s.setDeleted(false)
	a := s.spawnAgent(append([]string{"--install"}, folders...)...).AwaitReady()
	awaitLog(a, "will put the stock plugins back")
	return a
}

func awaitLog(a *testbed.Agent, text string) {
	a.Await(text, func() bool { return strings.Contains(a.Log(), text) })
}

func TestStockGoesBackOnlyWhenTheDaemonSetIsDeleted(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := n.DeployStock()
		stock := d.Tree()
		s := startAPIServer(n)

		a := s.startInstaller()
		installed := d.Tree()
		a.Stop().OK()
		d.ExpectTree("after an upgrade", installed)

		s.setDeleted(true)
		s.spawnAgent(append([]string{"--install", "--keep-on-delete"}, folders...)...).AwaitReady().Stop().OK()
		d.ExpectTree("with --keep-on-delete", installed)

		a = s.startInstaller()
		successor := n.SpawnAgent([]string{"--listen="})
		awaitLog(successor, "started")
		s.setDeleted(true)
		a.Stop().OK()
		successor.Stop().OK()
		d.ExpectTree("beside another agent", installed)

		a = s.startInstaller()
		s.setDeleted(true)
		a.Stop().OK()
		d.ExpectTree("after the deletion", stock)

		a = s.startInstaller()
		installed = d.Tree()
		s.server.Close()
		n.Contains(a.Stop().OK().Stderr, "cannot tell")
		d.ExpectTree("with the API server down", installed)
	})
}

func TestADeadPortIsAnEventOnItsPodAndALineInTheLog(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		n.Sh("iptables-legacy -P FORWARD ACCEPT")
		n.Add(n.Pod("a"), web, testbed.Env("CNI_ARGS", "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=front;K8S_POD_UID=uid-1"))
		s := startAPIServer(n)
		a := s.spawnAgent().AwaitReady()
		awaitLog(a, "doctor has a new")
		awaitEvent := func(parts ...string) {
			parts = append(parts, "POST /api/v1/namespaces/shop/events", `"name":"front"`, `"uid":"uid-1"`, "8080/tcp")
			a.Await(fmt.Sprint(parts), func() bool { return len(s.requestsWith(parts...)) > 0 })
		}

		// This changes neither the table's size nor any link.
		n.Sh("iptables-legacy -P FORWARD DROP")
		awaitEvent(`"HostPortDead"`, `"Warning"`, "FORWARD", "Remedy")
		n.Sh("iptables-legacy -P FORWARD ACCEPT")
		awaitEvent(`"HostPortRestored"`, `"Normal"`, "is back")
		n.ReloadFirewall()
		awaitEvent(`"HostPortRestored"`, `"Normal"`, "Restored the rules")
		n.Contains(a.Log(), "doctor has a new error: forward-drop", "doctor's error is gone")
		testbed.Equal(n, "reads", len(s.requestsWith("GET ")), 0)
	})
}

func TestChangesOutsideTheRulesetBecomeFindings(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		a := n.StartAgent().AwaitReady()
		awaitLog(a, "doctor has a new")
		n.Sh("echo 0 >/proc/sys/net/ipv4/ip_forward")
		a.AwaitMetric(1, "findings", `code="forwarding-off"`)
		n.Sh("ip link set br0 down")
		a.Await("a finding about the link", func() bool { return a.Metric("findings", `code="unreachable"`) > 0 })
	})
}

func TestWorksWithoutAToken(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		a := n.StartAgent("--node-name=node1", "--daemonset=kube-system/portmap-shim").AwaitReady()
		n.Contains(a.Stop().OK().Stderr, "working without the Kubernetes API")
	})
}

func TestSelfTestWantsThePortToLeadToItsOwnPod(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		test := func(address string) testbed.Reply {
			return n.Exec([]string{testbed.AgentBinary, "--listen=:9000", "--test-host-port=" + address})
		}
		n.Contains(test("[192.0.2.1]:9000").OK().Stdout, "leads to this pod")
		refused := test("192.0.2.1:9001")
		testbed.Equal(n, "exit status", refused.Exit, 1)
		n.Contains(refused.Stderr, "does not answer")
	})
}
