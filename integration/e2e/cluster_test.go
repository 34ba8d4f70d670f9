//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	installedShim    = binDir + "/" + string(shim)
	installedPortmap = binDir + "/" + string(stock)
	inSystem         = "--namespace=kube-system"
	// clientPort is where the client answers pods.
	clientPort = 7000
)

// A cluster is slow to start, so one serves for the whole story, and only one runs at a time.
func TestClusterIsRunFromKubectlAndHelm(t *testing.T) {
	for _, proxyMode := range []string{"iptables", "nftables"} {
		t.Run(proxyMode, func(t *testing.T) {
			testbed.Alone(t, testbed.IptablesNFT, func(n *testbed.Node) { clusterStory(newHost(n, stock), proxyMode) })
		})
	}
}

func clusterStory(h host, proxyMode string) {
	h.writeNetwork()
	h.Client.Serve("", clientPort, "client")
	c := h.startCluster()
	stopKubeProxy := c.startKubeProxy(proxyMode)
	manifest := c.loadRelease()

	h.T.Log("upgrade from the last release")
	elder := c.createPod("elder", 8080, stock)
	stopUsingElder := h.keepUsing(8080, "elder:80")
	c.installLastRelease()
	older := c.createPod("older", 8081, shim)
	stopUsingOlder := h.keepUsing(8081, "older:80")
	c.upgradeFromLastRelease()
	web := c.createPod("web", 8082, shim)
	c.helm("test", daemonSetName, timeoutFlag).OK()

	h.T.Log("other installers")
	c.survivesOtherInstallers()
	stopUsingElder()
	stopUsingOlder()

	h.T.Log("commands, and the events of a dead port")
	c.commandsWorkAsTyped()
	c.tellsOfADropPolicy(map[string]int{"elder": 8080, "older": 8081, "web": 8082})

	h.T.Log("a firewall reload")
	stopKubeProxy() // it would take minutes to notice
	h.ReloadFirewall()
	for port, name := range map[int]string{8080: "elder", 8081: "older", 8082: "web"} {
		h.awaitAnswer(testbed.TCP(port), name+":80")
		h.Client.Expect(testbed.UDP(port), name+":80")
		h.Self.Expect(testbed.TCP(port).At("127.0.0.1"), name+":80")
	}
	for _, sandbox := range []string{elder, older, web} {
		h.awaitWayOut(c.networkOf(sandbox), clientPort)
	}
	c.startKubeProxy(proxyMode)
	c.awaitEvent("pod/web", "HostPortRestored.*Restored the rules for 8082/tcp")
	c.awaitMetric(`repairs_total{action="restore",outcome="success"} [1-9]\d*`)
	c.awaitMetric(`operations_total{.*outcome="success",verb="ADD"} [1-9]\d*`)
	c.awaitMetric(`mappings{state="live",store="iptables-nft"} 6`)
	c.deletePods("older")
	h.Lacks(h.Rules(), older, "dport 8081")

	h.T.Log("replacing the agent, and helm uninstall")
	stopUsingElder, stopUsingWeb := h.keepUsing(8080, "elder:80"), h.keepUsing(8082, "web:80")
	c.staysInstalledWhileAgentsAreReplaced()
	c.helm("uninstall", daemonSetName).OK()
	c.awaitStock()
	c.createPod("later", 8081, stock)
	stopUsingLater := h.keepUsing(8081, "later:80")
	stopUsingElder()
	stopUsingWeb()
	c.deletePods("elder", "web")
	h.Lacks(h.Rules(), elder, web)

	h.T.Log("the manifest, on a node whose conflist arrives later")
	c.protectsALateNetwork(manifest)
	c.createPod("last", 8083, shim)
	stopUsingLast := h.keepUsing(8083, "last:80")

	h.T.Log("kubectl delete")
	c.WriteFile(manifestFile, manifest, 0o644)
	c.kubectl("delete", "--filename="+manifestFile)
	c.awaitStock()
	stopUsingLater()
	stopUsingLast()
	c.deletePods("--all")
	testbed.Equal(h.Node, "addresses held", h.leases(), "")
	h.Lacks(h.Rules(), "CNI-DN-")
}

// writeNetwork does what the pod of a network such as flannel does whenever it starts.
func (h host) writeNetwork() {
	h.Helper()
	h.WriteFile(conflistFile, masquerading(conflist(stock)), 0o644)
}

// loadRelease loads the image and unpacks the kubectl plugin of `make dist`. It returns
// conf/daemonset.yaml with that image's name.
func (c cluster) loadRelease() (manifest string) {
	c.Helper()
	c.Sh("mkdir -p " + firstOnPath + "; tar -C " + firstOnPath + " -xf " + c.released("_kubectl-linux-*.tar.gz"))
	archive := c.released("_image.tar")
	index := testbed.Decode[struct {
		Manifests []struct{ Annotations map[string]string }
	}](c.Node, c.Sh("tar -xOf "+archive+" index.json"))
	image := index.Manifests[0].Annotations["io.containerd.image.name"]
	c.load(archive, image)
	return strings.Replace(c.read(testbed.CheckoutDir+"/conf/daemonset.yaml"), productImage, image, 1)
}

func (c cluster) installLastRelease() {
	c.Helper()
	release := c.fetched("release")
	c.load(c.packImage(productImage, release+"/bin", "portmap-shim", "iptables-shim", "portmap-shim-agent"), productImage)
	c.helm("install", daemonSetName, release+"/conf/chart").OK()
	c.awaitRollOut()
}

// upgradeFromLastRelease follows the changelog.
func (c cluster) upgradeFromLastRelease() {
	c.Helper()
	upgrade := []string{"upgrade", daemonSetName, c.released("_chart.tgz"), "--reset-then-reuse-values"}
	c.Contains(c.helm(upgrade...).Stderr, "kubectl --namespace kube-system delete daemonset portmap-shim")
	c.kubectl(inSystem, "delete", "daemonset", daemonSetName)
	c.helm(upgrade...).OK()
	c.awaitRollOut()
	testbed.Equal(c.Node, "the conflist", c.read(conflistFile), masquerading(conflist(stock)))
	testbed.Equal(c.Node, "portmap is the agent's", c.hasAgentsPlugin(), true)
}

func (c cluster) awaitRollOut() {
	c.Helper()
	c.kubectl(inSystem, "rollout", "status", "daemonset/"+daemonSetName, timeoutFlag)
}

// hasAgentsPlugin reports whether the runtime's portmap is the plugin in the running agent's image.
func (c cluster) hasAgentsPlugin() bool {
	return c.TrySh("cmp "+installedPortmap+" "+c.agentProcess()+"/root/portmap-shim").Exit == 0
}

func (c cluster) awaitStock() {
	c.Helper()
	c.await("the agent to end", func() bool { return c.agentProcess() == "" })
	c.Sh("cd " + binDir + "; for name in portmap bridge; do cmp $name " + testbed.PeerDir + "/$name; done")
}

// awaitMetric scrapes the node's address from another machine, as Prometheus does.
func (c cluster) awaitMetric(pattern string) {
	c.Helper()
	c.awaitSample(c.Client, testbed.NodeV4, pattern)
}

// awaitEvent waits until `kubectl describe` shows a line that matches.
func (c cluster) awaitEvent(object, pattern string) {
	c.Helper()
	line := regexp.MustCompile(pattern)
	c.await(pattern+" on "+object, func() bool { return line.MatchString(c.kubectl("describe", object)) })
}

// survivesOtherInstallers undoes the installation in each way, and expects one agent to redo it each time.
func (c cluster) survivesOtherInstallers() {
	c.Helper()
	agent := c.agentProcess()
	c.Sh("cp --force " + testbed.StockPortmap + " " + installedPortmap)
	c.await("the overwritten plugin to be put back", c.hasAgentsPlugin)
	c.Must(os.Remove(installedPortmap))
	c.await("the removed plugin to be put back", c.hasAgentsPlugin)
	c.awaitMetric("installed 1")
	testbed.Equal(c.Node, "the agent's process", c.agentProcess(), agent)
}

func (c cluster) inAgent(line string) testbed.Reply {
	c.Helper()
	return c.tryKubectl(append([]string{inSystem, "exec", "daemonset/" + daemonSetName, "--"}, strings.Fields(line)...)...)
}

func (c cluster) commandsWorkAsTyped() {
	c.Helper()
	c.Contains(c.inAgent("portmap-shim doctor").OK().Stdout, "0 errors, 0 warnings")
	for _, remedy := range []string{"list", "repair", "install", "explain 8082"} {
		c.inAgent("portmap-shim " + remedy).OK()
	}
	blind := c.inAgent("portmap-shim --host-root= repair --remove " + c.sandboxOf("web"))
	c.Contains(blind.Stderr, "cannot see the node")
	c.Client.Expect(testbed.TCP(8082), "web:80")

	status := strings.Fields(c.kubectl("portmap-shim", "status"))
	c.Contains(strings.Join(status, " "), nodeName+" kube-system/portmap-shim-", " 6 none")
	c.Contains(c.kubectl("portmap-shim", "explain", "web:8082/tcp"), "Verdict: ok")

	c.apply(strings.ReplaceAll(podManifest("deaf", 8085), "containerPort: 80", "containerPort: 70"))
	c.kubectl("wait", "pod/deaf", "--for=condition=Ready", timeoutFlag)
	c.Contains(c.tryKubectl("portmap-shim", "explain", "deaf").Stdout, "Verdict: not-listening")
	c.deletePods("deaf")

	// No kubelet runs the pod that this node gets.
	c.apply(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "silent", "labels": {"kubernetes.io/os": "linux"}},
		"status": {"capacity": {"cpu": "1", "memory": "1Gi", "pods": "1"}}}`)
	silentFirst := regexp.MustCompile(`FINDINGS\nsilent .*does not answer.*\n` + nodeName)
	c.await("status to name the silent node", func() bool {
		reply := c.tryKubectl("portmap-shim", "status")
		return reply.Exit == 1 && silentFirst.MatchString(reply.Stdout)
	})
	c.kubectl("delete", "node", "silent")
	c.kubectl(inSystem, "delete", "pod", "--force", "--field-selector=spec.nodeName=silent")

	const account = "--as=system:serviceaccount:kube-system:" + daemonSetName
	for _, request := range []string{"get pods", "list events", "get nodes", "list daemonsets"} {
		words := append([]string{inSystem, "auth", "can-i", account}, strings.Fields(request)...)
		testbed.Equal(c.Node, "the agent may "+request, c.tryKubectl(words...).Stdout, "no\n")
	}
}

func (c cluster) tellsOfADropPolicy(hostPorts map[string]int) {
	c.Helper()
	c.Sh("iptables-nft -P FORWARD DROP")
	for pod, port := range hostPorts {
		c.awaitEvent("pod/"+pod, fmt.Sprintf("Warning +HostPortDead.*%d/tcp.*FORWARD.*Remedy", port))
	}
	c.awaitEvent("node/"+nodeName, "Warning +HostPortsUnhealthy.*forward-drop")
	status := c.tryKubectl("portmap-shim", "status")
	testbed.Equal(c.Node, "the exit status of status", status.Exit, 1)
	c.Contains(status.Stdout, "error forward-drop on "+nodeName)

	c.Sh("iptables-nft -P FORWARD ACCEPT")
	for pod, port := range hostPorts {
		c.awaitEvent("pod/"+pod, fmt.Sprintf("Normal +HostPortRestored.*%d/tcp.* is back", port))
	}
	c.Contains(c.kubectl(inSystem, "logs", "daemonset/"+daemonSetName), "new error: forward-drop", "error is gone")
}

func (c cluster) staysInstalledWhileAgentsAreReplaced() {
	c.Helper()
	const identity = "stat --format '%i %z' " + installedPortmap
	installed := c.Sh(identity)
	replace := func(how string, step func()) {
		earlier := c.agentProcess()
		step()
		c.await("a new agent after "+how, func() bool {
			_, earlierEnded := os.Stat(earlier)
			return earlierEnded != nil && c.agentProcess() != ""
		})
		c.awaitRollOut()
		c.await("it to read its DaemonSet", func() bool {
			return strings.Contains(c.tryKubectl(inSystem, "logs", "daemonset/"+daemonSetName).Stdout, "will put the stock")
		})
		testbed.Equal(c.Node, "portmap after "+how, c.Sh(identity), installed)
	}

	replace("an eviction by force", func() { c.kubectl(inSystem, "delete", "pod", "--all", "--force", "--grace-period=0") })
	replace("an eviction with the API server out of reach", func() {
		c.Sh("ip route replace unreachable " + serviceRange)
		c.kubectl(inSystem, "delete", "pod", "--all", timeoutFlag)
		c.Sh("ip route replace " + serviceRange + " dev lan0")
	})
	replace("an upgrade that turns the listener off", func() {
		c.helm("upgrade", daemonSetName, c.released("_chart.tgz"), "--set=port=0").OK()
	})
}

func (c cluster) protectsALateNetwork(manifest string) {
	c.Helper()
	c.Must(os.Remove(conflistFile))
	c.apply(manifest)
	c.await("the agent to say that it is not ready", func() bool {
		status, _ := askAgent(c.Client, testbed.NodeV4, "/readyz")
		return status == http.StatusServiceUnavailable
	})
	c.awaitMetric(`passes_total [1-9]\d*`)
	c.awaitMetric("installed 0")

	c.writeNetwork()
	c.awaitRollOut()
	c.awaitMetric("installed 1")
	testbed.Equal(c.Node, "portmap is the agent's", c.hasAgentsPlugin(), true)
}
