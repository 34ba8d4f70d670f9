package faults

import (
	"fmt"
	"os"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func valid(pods ...*Pod) Option {
	var entries []string
	for _, pod := range pods {
		entries = append(entries, fmt.Sprintf(`{"containerID": %q, "ifname": "eth0"}`, pod.ID))
	}
	return Config(`"cni.dev/valid-attachments": [` + strings.Join(entries, ",") + "]")
}

func TestGCRemovesWhatItsListLeavesOutAndSparesOtherNetworks(t *testing.T) {
	Each(t, func(n *Node) {
		listed, unlisted, unrecorded, foreign := n.Ghost("listed"), n.Ghost("unlisted"), n.Ghost("unrecorded"), n.Ghost("foreign")
		for i, pod := range []*Pod{listed, unlisted, unrecorded} {
			n.Add(pod, Map(8000+i, 80), DualStack)
		}
		n.Add(foreign, port80, Config(`"name": "pods2"`))
		n.Must(os.Remove(fileOf(recordsDir, unrecorded)))

		n.Call(GC, nil, valid(listed)).OK()
		for pod, want := range map[*Pod]Store{listed: n.Store, unlisted: nowhere, unrecorded: nowhere, foreign: n.Store} {
			expectIn(n, pod, want)
		}

		n.Call(GC, nil, valid()).OK()
		expectIn(n, listed, nowhere)
		expectIn(n, foreign, n.Store)
	})
}

func TestGCWithNoListRemovesOnlyTheProvenDead(t *testing.T) {
	Each(t, func(n *Node) {
		live, dead, rebooted, doubtful, foreign := n.Pod("live"), n.Pod("dead"), n.Ghost("rebooted"), n.Pod("doubtful"), n.Ghost("foreign")
		for i, pod := range []*Pod{live, dead, rebooted, doubtful} {
			n.Add(pod, Map(8000+i, 80))
		}
		n.Add(foreign, port80, Config(`"name": "pods2"`))
		n.Sh(`sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/earlier/" ` + fileOf(recordsDir, rebooted))
		n.Must(os.Remove(fileOf(recordsDir, doubtful)))
		for _, pod := range []*Pod{dead, foreign} {
			pod.Kill()
		}

		n.Call(GC, nil).OK()

		for pod, want := range map[*Pod]Store{live: n.Store, dead: nowhere, rebooted: nowhere, doubtful: n.Store, foreign: n.Store} {
			expectIn(n, pod, want)
		}
		Equal(n, "the one reported as kept", logged(n, "not known to be dead").Container, doubtful.ID)
	})
}

func TestGCWithAListThatCannotBeReadRemovesNothing(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		for _, list := range []string{`"all"`, `[{"id": "x"}]`} {
			n.Call(GC, nil, Config(`"cni.dev/valid-attachments": `+list)).Refused(badConfig, "cni.dev/valid-attachments")
		}
		expectIn(n, web, IptablesNFT)
	})
}

func TestGCThatCannotRemoveFailsWithTheCause(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Add(n.Ghost("web"), port80)
		n.Install(Broken)
		n.Call(GC, nil, valid()).Refused(internal, "binary-broken: ", BrokenLibrary)
	})
}
