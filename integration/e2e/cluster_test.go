//go:build e2e

package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	installedShim = binDir + "/" + string(shim)
	// clientPort is where the client answers pods.
	clientPort = 7000
)

// A cluster is slow to start, so one serves for the whole story.
func TestClusterStaysProtectedFromRollOutToRollback(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		h := newHost(n, stock)
		h.writeNetwork()
		h.Client.Serve("", clientPort, "client")
		c := h.startCluster()
		manifest := c.loadRelease()

		h.T.Log("upgrade from the last release")
		elder := c.createPod("elder", 8080, stock)
		stopUsingElder := h.keepUsing(8080, "elder:80")
		c.rollOutLastRelease()
		older := c.createPod("older", 8081, shim)
		stopUsingOlder := h.keepUsing(8081, "older:80")
		c.apply(manifest)
		c.awaitRollOut()
		testbed.Equal(n, "the plugin is the agent's", c.hasAgentsPlugin(), true)
		web := c.createPod("web", 8082, shim)

		h.T.Log("other installers")
		c.survivesOtherInstallers()
		stopUsingElder()
		stopUsingOlder()

		h.T.Log("a firewall reload")
		h.ReloadFirewall()
		for port, name := range map[int]string{8080: "elder", 8081: "older", 8082: "web"} {
			h.awaitAnswer(testbed.TCP(port), name+":80")
			h.Client.Expect(testbed.UDP(port), name+":80")
			h.Self.Expect(testbed.TCP(port).At("127.0.0.1"), name+":80")
		}
		for _, sandbox := range []string{elder, older, web} {
			h.awaitWayOut(c.networkOf(sandbox), clientPort)
		}
		c.awaitMetric(`repairs_total{action="restore",outcome="success"} [1-9]\d*`)
		c.awaitMetric(`operations_total{.*outcome="success",verb="ADD"} 1`)
		c.awaitMetric(`mappings{state="live",store="iptables-nft"} 6`)
		c.deletePods("older")
		h.Lacks(h.Rules(), older, "dport 8081")

		h.T.Log("rollback")
		stopUsingElder, stopUsingWeb := h.keepUsing(8080, "elder:80"), h.keepUsing(8082, "web:80")
		c.rollBackThroughChart()
		testbed.Equal(n, "the conflist", h.read(conflistFile), masquerading(conflist(stock)))
		c.createPod("later", 8081, stock)
		stopUsingLater := h.keepUsing(8081, "later:80")
		stopUsingElder()
		stopUsingWeb()
		c.deletePods("elder", "web")
		h.Lacks(h.Rules(), elder, web)
		h.Command("uninstall", "--purge").OK()

		h.T.Log("roll-out on a node that has only stock")
		c.apply(manifest)
		c.awaitRollOut()
		testbed.Equal(n, "the plugin is the agent's", c.hasAgentsPlugin(), true)
		c.createPod("last", 8083, shim)

		h.T.Log("a conflist that arrives later")
		c.protectsALateNetwork()
		c.createPod("late", 8084, shim)
		stopUsingLater()

		c.deletePods("--all")
		testbed.Equal(n, "addresses held", h.leases(), "")
		h.Lacks(h.Rules(), "CNI-DN-")
	})
}

// writeNetwork does what the pod of a network such as flannel does whenever it starts.
func (h host) writeNetwork() {
	h.Helper()
	h.WriteFile(conflistFile, masquerading(conflist(stock)), 0o644)
}

// loadRelease loads the image of `make dist`, and returns conf/daemonset.yaml with that image's name.
func (c cluster) loadRelease() (manifest string) {
	c.Helper()
	archive := c.released("_image.tar")
	index := testbed.Decode[struct {
		Manifests []struct{ Annotations map[string]string }
	}](c.Node, c.Sh("tar -xOf "+archive+" index.json"))
	image := index.Manifests[0].Annotations["io.containerd.image.name"]
	c.load(archive, image)
	return strings.Replace(c.read(testbed.CheckoutDir+"/conf/daemonset.yaml"), productImage, image, 1)
}

func (c cluster) rollOutLastRelease() {
	c.Helper()
	release := c.fetched("release")
	c.load(c.packImage(productImage, release+"/bin", "portmap-shim", "iptables-shim"), productImage)
	c.apply(c.read(release + "/conf/daemonset.yaml"))
	c.awaitRollOut()
	c.Sh("cmp " + installedShim + " " + release + "/bin/portmap-shim")
}

func (c cluster) awaitRollOut() {
	c.Helper()
	c.kubectl("--namespace=kube-system", "rollout", "status", "daemonset/"+daemonSetName, timeoutFlag)
}

// hasAgentsPlugin reports whether the runtime's plugin is the one in the running agent's image.
func (c cluster) hasAgentsPlugin() bool {
	return c.TrySh("cmp "+installedShim+" "+c.agentProcess()+"/root/portmap-shim").Exit == 0
}

// awaitMetric scrapes the node's address from another machine, as Prometheus does.
func (c cluster) awaitMetric(pattern string) {
	c.Helper()
	c.awaitSample(c.Client, testbed.NodeV4, pattern)
}

func (c cluster) awaitOurConflist() {
	c.Helper()
	c.await("the conflist to name portmap-shim", func() bool { return c.read(conflistFile) == masquerading(conflist(shim)) })
}

// survivesOtherInstallers undoes the installation in each way, and expects one agent to redo it each time.
func (c cluster) survivesOtherInstallers() {
	c.Helper()
	agent := c.agentProcess()
	c.writeNetwork()
	c.awaitOurConflist()
	c.Must(os.WriteFile(conflistFile, []byte(masquerading(conflist(stock))), 0o644)) // in place, this time
	c.awaitOurConflist()

	c.Sh("cp --force " + testbed.StockPortmap + " " + installedShim)
	c.await("the overwritten plugin to be put back", c.hasAgentsPlugin)
	c.Must(os.Remove(installedShim))
	c.await("the removed plugin to be put back", c.hasAgentsPlugin)

	c.awaitMetric("installed 1")
	testbed.Equal(c.Node, "the agent's process", c.agentProcess(), agent)
}

// rollBackThroughChart moves from the plain manifest to the chart, and then follows the manual.
func (c cluster) rollBackThroughChart() {
	c.Helper()
	chart := c.released("_chart.tgz")
	c.kubectl("--namespace=kube-system", "delete", "daemonset", daemonSetName, "--cascade=foreground", timeoutFlag)
	// This preset has --as-portmap, so stock's binary has to come back too.
	c.helm("install", daemonSetName, chart, "--set=preset=flannel")
	c.awaitRollOut()
	c.Sh("cmp " + installedShim + " " + filepath.Join(binDir, string(stock)))

	c.helm("upgrade", daemonSetName, chart, "--reuse-values", "--set=rollback=true")
	c.awaitRollOut()
	c.Sh("cmp " + testbed.StockPortmap + " " + filepath.Join(binDir, string(stock)))
	c.helm("uninstall", daemonSetName)
	c.await("the agent to end", func() bool { return c.agentProcess() == "" })
}

// protectsALateNetwork starts the agent on a node that has no conflist yet.
func (c cluster) protectsALateNetwork() {
	c.Helper()
	c.Must(os.Remove(conflistFile))
	c.kubectl("--namespace=kube-system", "delete", "pod", "--all", timeoutFlag)
	c.await("the new agent to say that it is not ready", func() bool {
		status, _ := askAgent(c.Client, testbed.NodeV4, "/readyz")
		return status == http.StatusServiceUnavailable
	})
	c.awaitMetric(`passes_total [1-9]\d*`)
	c.awaitMetric("installed 0")

	c.writeNetwork()
	c.awaitOurConflist()
	c.awaitRollOut()
	c.awaitMetric("installed 1")
}
