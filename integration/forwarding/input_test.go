package forwarding

import (
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func mapping(members string) string {
	return `"runtimeConfig": {"portMappings": [{"hostPort": 9090, "containerPort": 80}, {` + members + `}]}`
}

// badInput is a request's members, and what the error must name.
var badInput = map[string][]string{
	mapping(`"hostPort": 0, "containerPort": 80`):                            {"portMappings[1].hostPort", "0"},
	mapping(`"hostPort": 65536, "containerPort": 80`):                        {"hostPort", "65536"},
	mapping(`"hostPort": "80", "containerPort": 80`):                         {"hostPort", `"80"`},
	mapping(`"hostPort": 80, "containerPort": -1`):                           {"containerPort", "-1"},
	mapping(`"hostPort": 80`):                                                {"containerPort", "absent"},
	mapping(`"hostPort": 80, "containerPort": 80, "protocol": "icmp"`):       {"protocol", "icmp"},
	mapping(`"hostPort": 80, "containerPort": 80, "protocol": "tcp\n-F"`):    {"protocol", `tcp\n-F`},
	mapping(`"hostPort": 80, "containerPort": 80, "hostIP": "192.0.2.1/24"`): {"hostIP", "192.0.2.1/24"},
	mapping(`"hostPort": 80, "containerPort": 80, "hostIP": "fe80::1%eth0"`): {"hostIP", "fe80::1%eth0"},
	`"runtimeConfig": {"portMappings": {"hostPort": 80}}`:                    {"portMappings", "hostPort"},
	`"runtimeConfig": []`:                                                    {"runtimeConfig", "[]"},
	`"prevResult": null`:                                                     {"prevResult", "absent"},
	`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.88.0"}]}`: {"prevResult", "10.88.0"},
	`"snat": "yes"`:     {"snat", "yes"},
	`"masqAll": 1`:      {"masqAll", "1"},
	`"markMasqBit": 32`: {"markMasqBit", "32"},
	`"markMasqBit": 3, "externalSetMarkChain": "MARKS"`:                                       {"markMasqBit", "3", "MARKS"},
	`"externalSetMarkChain": "MARKS -j ACCEPT"`:                                               {"externalSetMarkChain", "MARKS -j ACCEPT"},
	`"externalSetMarkChain": "ACCEPT"`:                                                        {"externalSetMarkChain", "ACCEPT"},
	`"externalSetMarkChain": "OUTPUT"`:                                                        {"externalSetMarkChain", "OUTPUT"},
	`"externalSetMarkChain": "CNI-HOSTPORT-DNAT"`:                                             {"externalSetMarkChain", "CNI-HOSTPORT-DNAT"},
	`"externalSetMarkChain": "MARKS", "backend": "nftables"`:                                  {"externalSetMarkChain", "MARKS", "nftables"},
	`"backend": "ebpf"`:                                                                       {"backend", "ebpf"},
	`"conditionsV4": "-s 192.0.2.2"`:                                                          {"conditionsV4", "-s 192.0.2.2"},
	`"conditionsV6": ["-s", "::2\n-F"]`:                                                       {"conditionsV6", `::2\n-F`},
	`"conditionsV4": ["-s", "192.0.2.2"], "conditionsV6": ["ip6 saddr ::2"], "backend": null`: {"conditionsV6", "ip6 saddr ::2"},
	`"conditionsV4": ["ip", "saddr", "192.0.2.2"], "backend": "iptables"`:                     {"conditionsV4", "saddr", "backend"},
	`"iptablesMode": "old"`:                                                                   {"iptablesMode", "old"},
	`"timeout": 30`:                                                                           {"timeout", "30"},
	`"teardownTimeout": "-1s"`:                                                                {"teardownTimeout", "-1s"},
	`"hostRoot": "/run/nowhere"`:                                                              {"hostRoot", "/run/nowhere"},
	`"dataDir": "records"`:                                                                    {"dataDir", "records"},
	`"dataDir": "/run/open"`:                                                                  {"dataDir", "/run/open"},
	`"logFile": "/run/notes.txt"`:                                                             {"logFile", "/run/notes.txt"},
	`"logLevel": "loud"`:                                                                      {"logLevel", "loud"},
}

func TestBadValueIsNamedAndChangesNothing(t *testing.T) {
	Each(t, func(n *Node) {
		n.Sh("mkdir -m 777 /run/open")
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))
		state := func() string { return n.Rules() + n.Sh("find "+DataDir+" /run/open -type f -exec cat {} +") }
		before := state()

		for members, names := range badInput {
			n.Call(Add, web, Config(members), Map(9090, 80)).Refused(7, names...)
		}
		Equal(n, "rules and records", state(), before)
	})
}

func TestDelCleansUpWhateverIsWrongWithItsRequest(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Pod("web")
		for members := range badInput {
			n.Add(web, Map(8080, 80))
			n.Del(web, Config(members))
			n.Client.Expect(TCP(8080), Nobody)
		}
	})
}

func TestCallThatBreaksTheProtocolGetsTheProtocolsCode(t *testing.T) {
	Run(t, func(n *Node) {
		web, port := n.Pod("web"), Map(8080, 80)
		before := n.Rules()

		n.Call(Add, web, port, Config(`"cniVersion": "9.9.9"`)).Refused(1, "cniVersion", "9.9.9")
		n.Call(Add, web, port, Env("CNI_IFNAME", "")).Refused(4, "CNI_IFNAME")
		n.Call(Add, web, port, Env("CNI_CONTAINERID", `a" -j ACCEPT`)).Refused(4, "containerID")
		n.Call(Add, web, Stdin(`{"name": "pods"`)).Refused(6, "JSON")
		n.Call(Add, web, Stdin(`[]`)).Refused(6, "JSON")
		n.Call(Add, web, port, Config(`"name": "../pods"`)).Refused(7, "name", "../pods")
		n.Call(Add, web, Stdin(strings.Repeat(" ", 32<<20)+"{}")).Refused(7, "32 MiB")
		n.Call(Add, web, port, Env("CNI_NETNS", "/proc/1/ns/net")).Refused(8, "CNI_NETNS")
		Equal(n, "rules", n.Rules(), before)
	})
}
