package operating

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestListFiltersByPortPodAndState(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		front, gone := n.Pod("a"), n.Pod("gone")
		n.Add(front, named, web.On(testbed.NodeV4), testbed.Map(9000, 80).UDP().Run(10))
		gone.ID = "default-" + gone.ID // as nerdctl names it
		n.Add(gone, testbed.Map(9005, 80))
		gone.Kill()
		for flags, want := range map[string]string{
			"--port 9005":                    "9000 9005",
			"--port 9005/UDP":                "9000",
			"--port 8080,9009":               "8080 9000",
			"--port 192.0.2.9:8080":          "",
			"--pod shop/front":               "8080 9000",
			"--pod front --port 9005":        "9000",
			"--pod " + gone.ID[8:20]:         "9005",
			"--pod " + gone.ID:               "9005",
			"--pod " + gone.ID[8:10]:         "",
			"--state Dead":                   "9005",
			"--state live --state dead":      "8080 9000 9005",
			"--state missing,shadowed,live ": "8080 9000",
		} {
			var ports []string
			for _, r := range testbed.Decode[[]row](n, n.Command(strings.Fields("list --json "+flags)...).OK().Stdout) {
				ports = append(ports, fmt.Sprint(r.HostPort))
			}
			testbed.Equal(n, flags, strings.Join(ports, " "), want)
		}
		n.Contains(n.Command("list", "--port", "1").OK().Stdout, "No mapping fits")
		for _, bad := range []string{"--port=http", "--state=alive", "--pod=", "--port="} {
			testbed.Equal(n, "exit status for "+bad, n.Command("list", bad).Exit, 2)
		}
	})
}
