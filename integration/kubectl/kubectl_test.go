// Package kubectl tests the kubectl plugin against a stand-in for a cluster with many nodes, and faulty ones.
// `make e2e RUN=Cluster` runs it against a real one.
package kubectl

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/streaming/pkg/httpstream/wsstream"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// agent answers a command in a node's agent pod.
type agent func(command string) (stdout string, exit int)

// cluster has an agent for each node, or nil, and pods in the namespace shop.
type cluster struct {
	agents map[string]agent
	pods   map[string]corev1.PodSpec
}

// plugin serves the cluster, and returns a function that runs the plugin on it.
func (c cluster) plugin(n *testbed.Node) func(line string, options ...testbed.Option) testbed.Reply {
	reply := func(w http.ResponseWriter, object any) {
		w.Header().Set("Content-Type", "application/json")
		n.Must(json.NewEncoder(w).Encode(object))
	}
	var nodes corev1.NodeList
	var agents corev1.PodList
	for name, agent := range c.agents {
		nodes.Items = append(nodes.Items, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
		if agent != nil {
			meta := metav1.ObjectMeta{Namespace: "system", Name: "on-" + name}
			agents.Items = append(agents.Items, corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{NodeName: name}})
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/api/v1/nodes", func(w http.ResponseWriter, _ *http.Request) { reply(w, nodes) })
	mux.HandleFunc("/api/v1/pods", func(w http.ResponseWriter, _ *http.Request) { reply(w, agents) })
	mux.HandleFunc("/api/v1/namespaces/system/pods/{name}/exec", c.exec)
	for name, spec := range c.pods {
		mux.HandleFunc("/api/v1/namespaces/shop/pods/"+name, func(w http.ResponseWriter, _ *http.Request) {
			reply(w, corev1.Pod{Spec: spec})
		})
	}
	server := httptest.NewServer(mux)
	return func(line string, options ...testbed.Option) testbed.Reply {
		words := []string{testbed.ProductDir + "/kubectl-portmap_shim", "-s", server.URL}
		return n.Exec(append(words, strings.Fields(line)...), options...)
	}
}

func (c cluster) exec(w http.ResponseWriter, request *http.Request) {
	agent := c.agents[strings.TrimPrefix(request.PathValue("name"), "on-")]
	stdout, exit := agent(strings.Join(request.URL.Query()["command"], " "))

	const stdoutChannel, statusChannel = 1, 3
	channels := []wsstream.ChannelType{wsstream.IgnoreChannel, wsstream.WriteChannel, wsstream.WriteChannel, wsstream.WriteChannel}
	conn := wsstream.NewConn(map[string]wsstream.ChannelProtocolConfig{"v5.channel.k8s.io": {Binary: true, Channels: channels}})
	_, streams, err := conn.Open(w, request)
	if err != nil {
		return
	}
	defer conn.Close()
	fmt.Fprint(streams[stdoutChannel], stdout)
	if exit != 0 {
		fmt.Fprintf(streams[statusChannel], `{"status": "Failure", "reason": "NonZeroExitCode",
			"details": {"causes": [{"reason": "ExitCode", "message": "%d"}]}}`, exit)
	}
}

func reporting(findings string, exit int) agent {
	return func(string) (string, int) {
		return `{"release": "v1.2.0", "mappings": 3, "findings": [` + findings + `]}`, exit
	}
}

func TestStatusListsTheTroubledNodesFirstAndSaysWhy(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const drop = `{"code": "forward-drop", "severity": "error", "evidence": "it \u001b[2Jdrops", "remedy": "accept"}`
		plugin := cluster{agents: map[string]agent{
			"a": reporting("", 0),
			"b": reporting(`{"code": "outdated", "severity": "warning", "evidence": "old", "remedy": "upgrade"}`, 0),
			"c": reporting(drop+","+drop, 1),
			"d": nil,
			"e": func(string) (string, int) { select {} },
			"f": func(string) (string, int) { return "", 137 },
		}}.plugin(n)

		reply := plugin("status --timeout 3s")
		testbed.Equal(n, "exit status", reply.Exit, 1)
		testbed.Equal(n, "progress with no terminal", reply.Stderr, "")
		testbed.Equal(n, "the report", reply.Stdout, `NODE   AGENT         RELEASE   MAPPINGS   FINDINGS
c      system/on-c   v1.2.0    3          forward-drop
d      -             -         -          no agent runs on this node
e      system/on-e   -         -          the agent does not answer within --timeout
f      system/on-f   -         -          the agent does not answer: command terminated with exit code 137
b      system/on-b   v1.2.0    3          outdated
a      system/on-a   v1.2.0    3          none

error forward-drop on c
  it ^[[2Jdrops
  Remedy: accept

warning outdated on b
  old
  Remedy: upgrade
`)
	})
}

func TestStatusAsksNodesSideBySideAndShowsProgressOnATerminal(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const nodes = 40
		var allAsked sync.WaitGroup
		c := cluster{agents: map[string]agent{}}
		for i := range nodes {
			c.agents[fmt.Sprint("node", i)] = func(command string) (string, int) {
				testbed.Equal(n, "the command", command, "/portmap-shim doctor --json")
				allAsked.Done()
				allAsked.Wait()
				return reporting("", 0)(command)
			}
		}
		plugin := c.plugin(n)

		allAsked.Add(nodes)
		type node struct {
			Node, Agent, Release string
			Mappings             int
		}
		report := testbed.Decode[struct{ Nodes []node }](n, plugin("status --json").OK().Stdout)
		testbed.Equal(n, "nodes", len(report.Nodes), nodes)
		testbed.Equal(n, "the first", report.Nodes[0], node{"node0", "system/on-node0", "v1.2.0", 3})

		allAsked.Add(nodes)
		terminal := testbed.Via("sh", "-c", `script --quiet --return --command "$*" /dev/null`, "-")
		n.Contains(plugin("status", terminal).OK().Stdout, "Asked 40 of 40 nodes")
	})
}

func TestExplainRunsOnThePodsNodeForEachPortThatIsMeant(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		web := []corev1.Container{{Ports: []corev1.ContainerPort{
			{ContainerPort: 80, HostPort: 8080, Protocol: "TCP"},
			{ContainerPort: 53, HostPort: 5353, Protocol: "UDP", HostIP: "2001:db8::1"},
			{ContainerPort: 9090, Protocol: "TCP"},
		}}}
		plugin := cluster{
			agents: map[string]agent{"bare": nil, "a": func(command string) (string, int) {
				return strings.TrimPrefix(command, "/portmap-shim explain ") + "\n", strings.Count(command, "udp")
			}},
			pods: map[string]corev1.PodSpec{
				"web":      {NodeName: "a", Containers: web},
				"host":     {NodeName: "a", Containers: web, HostNetwork: true},
				"waiting":  {Containers: web},
				"orphaned": {NodeName: "bare", Containers: web},
			},
		}.plugin(n)

		for line, want := range map[string]struct {
			exit int
			said string
		}{
			"web --json":        {1, "--json=true 8080/tcp\n--json=true [2001:db8::1]:5353/udp\n"},
			"pod/web:8080":      {0, "== Host port 8080/tcp on node a\n8080/tcp\n"},
			"web:53/UDP --json": {1, "--json=true [2001:db8::1]:5353/udp\n"},
			"web:80 --wait 1m --from 192.0.2.2 --json": {0, "--wait=1m0s --from=192.0.2.2 --json=true 8080/tcp\n"},
			"web:9090":            {1, "pod shop/web has no host port 9090\n"},
			"web:8080/udp":        {1, "has no host port 8080/udp"},
			"host":                {1, "uses the node's network"},
			"waiting":             {1, "is on no node yet"},
			"orphaned":            {1, "node bare: no agent runs"},
			"nobody":              {1, "pods nobody"},
			"web:http":            {2, "must be like"},
			"web --from nonsense": {2, "--from"},
			"":                    {2, "kubectl portmap-shim explain --help"},
		} {
			reply := plugin("explain -n shop " + line)
			testbed.Equal(n, "exit status of "+line, reply.Exit, want.exit)
			n.Contains(reply.Stdout+reply.Stderr, want.said)
		}
	})
}
