//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// udpRange is the first host port of a run that covers all of a test pod's ports.
const udpRange = 20000

func (h host) expectUDPRange(name string) {
	h.Helper()
	for i := 0; i < servedPorts && !h.Failed(); i++ {
		h.Client.Expect(testbed.UDP(udpRange+i).From(5000), fmt.Sprintf("%s:%d", name, 80+i))
	}
}

func TestContainerdPodHasItsPortsUntilItIsRemoved(t *testing.T) {
	inBothModes(t, shim, func(h host) {
		c := h.startContainerd()
		ports := []testbed.Port{testbed.Map(8080, 80), testbed.Map(8081, 81).On(testbed.NodeSecondV4), testbed.Map(0, 82)}
		for i := range servedPorts {
			ports = append(ports, testbed.Map(udpRange+i, 80+i).UDP())
		}

		web := c.runPod("web", ports...)
		h.Self.Expect(testbed.TCP(8080).At("127.0.0.1"), "web:80")
		h.Client.Expect(testbed.TCP(8081).At(testbed.NodeSecondV4), "web:81")
		h.Client.Expect(testbed.TCP(8081), testbed.Nobody)
		h.expectUDPRange("web")
		h.Contains(h.Rules(h.Store), web)
		h.Contains(h.Command("list").OK().Stdout, "default/web", "20000-20099", "live")

		c.removePod(web)
		h.Client.Expect(testbed.TCP(8080), testbed.Nobody)
		h.expectNoPodLeft()

		// The client's UDP flows are the same ones as before.
		c.runPod("next", ports...)
		h.expectUDPRange("next")
	})
}

func TestContainerd2WithBrokenIptablesIsProtectedByAPlainInstall(t *testing.T) {
	inBothModes(t, stock, func(h host) {
		// With this version, containerd asks each plugin for its STATUS.
		h.WriteFile(conflistFile, strings.Replace(withWholeChain(conflist(stock)), "1.0.0", "1.1.0", 1), 0o644)
		h.Client.Serve("", 443, "client")
		c := h.startContainerd2()
		elder := c.runPod("elder", testbed.Map(8080, 80))
		h.breakRuntimesIptables()
		if _, err := c.runtime.StopPodSandbox(h.Context(), &cri.StopPodSandboxRequest{PodSandboxId: elder}); err == nil {
			h.Fatal("stock's plugins tore the pod down without iptables")
		}

		h.install()
		c.removePod(elder)
		web := c.runPod("web", testbed.Map(8080, 80))
		h.awaitWayOut(c.networkOf(web), 443)
		h.Lacks(h.Command("doctor").Stdout, "not-installed")
		c.removePod(web)
		h.expectNoPodLeft()
	})
}
