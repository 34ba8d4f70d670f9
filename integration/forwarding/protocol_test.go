package forwarding

import (
	"encoding/json"
	"fmt"
	"reflect"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func expectSameJSON(n *Node, got, want string) {
	n.Helper()
	if !reflect.DeepEqual(Decode[map[string]any](n, got), Decode[map[string]any](n, want)) {
		n.Errorf("got  %s\nwant %s", got, want)
	}
}

// resultIn is a result with every field that the CNI version has.
func resultIn(version string, pod *Pod) string {
	const dns, routes = `"dns": {"nameservers": ["10.88.0.1"]}`, `"routes": [{"dst": "0.0.0.0/0"}]`
	if version < "0.3.0" {
		return fmt.Sprintf(`{"cniVersion": %q, "ip4": {"ip": "%s/16", "gateway": "10.88.0.1", %s}, %s}`, version, pod.IPv4, routes, dns)
	}
	family := ""
	if version < "1.0.0" {
		family = `"version": "4", `
	}
	return fmt.Sprintf(`{"cniVersion": %q, "interfaces": [{"name": "br0"}, {"name": "eth0", "mac": "02:00:00:00:00:02", "sandbox": %q}],
		"ips": [{%s"interface": 0, "address": "10.88.0.1/16"}, {%[3]s"interface": 1, "address": "%s/16", "gateway": "10.88.0.1"}], %s, %s}`,
		version, pod.Netns, family, pod.IPv4, routes, dns)
}

func TestEveryCNIVersionOfStocksWorksAndPassesTheResultThrough(t *testing.T) {
	Each(t, func(n *Node) {
		stocks := n.Call(Version, nil, Stock).OK().Stdout
		expectSameJSON(n, n.Call(Version, nil).OK().Stdout, stocks)

		web := n.Pod("web")
		for _, version := range Decode[struct{ SupportedVersions []string }](n, stocks).SupportedVersions {
			result := resultIn(version, web)
			request := with(Config(fmt.Sprintf(`"cniVersion": %q, "prevResult": %s`, version, result)))
			expectSameJSON(n, n.Add(web, request...).Stdout, result)

			request = and(request, Map(8080, 80))
			expectSameJSON(n, n.Add(web, request...).Stdout, result)
			n.Client.Expect(TCP(8080), "web:80")
			if version >= "0.4.0" {
				Equal(n, "CHECK's output", n.Call(Check, web, request...).OK().Stdout, "")
			} else {
				n.Call(Check, web, request...).Refused(1, version)
			}
			Equal(n, "DEL's output", n.Del(web, request...).Stdout, "")
			n.Client.Expect(TCP(8080), Nobody)
		}
	})
}

// captured returns a call that a real runtime made.
func captured(n *Node, name string) (env map[string]string, options []Option) {
	n.Helper()
	call := Decode[struct {
		Env   map[string]string
		Stdin json.RawMessage
	}](n, readFile(n, "testdata/requests/"+name+".json"))
	options = with(Stdin(string(call.Stdin)), Env("CNI_PATH", ProductDir))
	for name, value := range call.Env {
		options = append(options, Env(name, value))
	}
	return call.Env, options
}

func TestRequestsOfRealRuntimesWorkAsTheyAre(t *testing.T) {
	Each(t, func(n *Node) {
		if n.Store == Nftables {
			n.Install(Empty) // the requests name no back end
		}
		web := n.Pod("web", 80, 53, 20000, 20099)
		replay := func(name string, changes ...Option) {
			env, options := captured(n, name)
			if path := env["CNI_NETNS"]; path != "" {
				n.Sh("ln -sf " + web.Netns + " " + path)
			}
			n.Exec([]string{Shim}, and(changes, options...)...).OK()
		}
		asDel := Env("CNI_COMMAND", "DEL")
		replay("containerd-status")

		replay("kubelet-add")
		Equal(n, "rules in the node's store", n.Holds(web, n.Store), true)
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(UDP(8081), "web:53")
		n.Contains(n.Log(), "default/web-node1")
		replay("kubelet-add", asDel)

		replay("podman-add")
		n.Client.Expect(UDP(20000), "web:20000")
		n.Client.Expect(UDP(20099), "web:20099")
		replay("podman-add", Env("CNI_COMMAND", "CHECK"))
		replay("podman-add", asDel)
		expectGone(n, web)

		second, _ := captured(n, "containerd-second-del")
		replay("kubelet-add", Env("CNI_CONTAINERID", second["CNI_CONTAINERID"]))
		replay("containerd-second-del")
		expectGone(n, web)
	})
}

func TestRequestAsPeopleTypeItGivesTheSameRules(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Config(`"masqAll": true`), Map(8080, 80), Map(53, 53).UDP())
		clean := n.Rules()
		n.Del(web)

		n.Add(web, Stdin("\r\n{\t\"CNIVersion\":\"1.1.0\",\r\n\"NAME\":\"pods\",\"MasqAll\":true,\"colour\":\"blue\",\"snat\":null,\r\n"+
			`"RuntimeConfig":{"PortMappings":[{"HostPort":8080,"containerport":80},{"hostPort":53,"containerPort":53,"protocol":"UDP","hostIP":""},`+
			`{"hostPort":8080,"containerPort":80,"protocol":"Tcp"}]},"prevResult":`+resultIn("1.1.0", web)+"}\r\n"))
		Equal(n, "rules", n.Rules(), clean)
	})
}
