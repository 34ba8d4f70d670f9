package faults

import (
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestDelRemovesTheRulesBesideAListOfMillions(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		for place, item := range map[string]string{
			`"conditionsV4": LIST`:                                  `""`,
			`"runtimeConfig": {"portMappings": LIST}`:               `{"hostPort":1,"containerPort":1}`,
			`"runtimeConfig": {"portMappings": [{"hostIP": LIST}]}`: `0`,
			`"prevResult": {"ips": LIST}`:                           `{}`,
			`"prevResult": {"cniVersion": "1.0.0", "routes": LIST}`: `{}`,
		} {
			n.Add(web, port80)
			list := "[" + strings.Repeat(item+",", (24<<20)/(len(item)+1)) + item + "]"
			request := Stdin(`{"name": "pods", "teardownTimeout": "2m", ` + strings.Replace(place, "LIST", list, 1) + "}")

			reply := n.Del(web, request, Via("prlimit", "--data=419430400"))

			if n.Holds(web, n.Store) {
				n.Errorf("rules are left with %s: %s", place, reply)
			}
		}
	})
}

func TestWrappedDelSucceedsBesideAListOfMillions(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		list := "[" + strings.Repeat("{},", 8<<20) + "{}]"
		for _, place := range []string{`"args": {"a": LIST}`, `"prevResult": {"ips": LIST}`, `"runtimeConfig": {"portMappings": LIST}`} {
			request := Stdin(`{"cniVersion": "1.0.0", "name": "pods", "type": "iptables-shim", "teardownTimeout": "2m", "delegate": {"type": "loopback"}, ` +
				strings.Replace(place, "LIST", list, 1) + "}")

			reply := n.Call(Del, web, Plugin(Wrapper), request, Via("prlimit", "--data=419430400"))

			Equal(n, "exit status with "+place, reply.Exit, 0)
		}
	})
}
