package testbed

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
)

// Network is the name of the network that calls use, unless Config gives another.
const Network = "pods"

// Verb is a CNI command.
type Verb string

// The CNI commands.
const (
	Add     Verb = "ADD"
	Del     Verb = "DEL"
	Check   Verb = "CHECK"
	GC      Verb = "GC"
	Status  Verb = "STATUS"
	Version Verb = "VERSION"
)

// Option changes one call.
type Option interface{ apply(*call) }

type call struct {
	plugin    string
	ports     []Port
	dualStack bool
	config    []string
	env       []string
	via       []string
	stdin     *string
}

func (c *call) take(options []Option) {
	for _, option := range options {
		option.apply(c)
	}
}

type optionFunc func(*call)

func (f optionFunc) apply(c *call) { f(c) }

// Port is one entry of portMappings.
type Port struct {
	Host      int    `json:"hostPort"`
	Container int    `json:"containerPort"`
	Protocol  string `json:"protocol"`
	HostIP    string `json:"hostIP,omitempty"`
}

// Map maps a TCP host port to a container port.
func Map(host, container int) Port { return Port{Host: host, Container: container, Protocol: "tcp"} }

// UDP changes the protocol.
func (p Port) UDP() Port { p.Protocol = "udp"; return p }

// On sets the hostIP.
func (p Port) On(hostIP string) Port { p.HostIP = hostIP; return p }

// Run is count mappings like p, on consecutive host and container ports.
func (p Port) Run(count int) Option {
	return optionFunc(func(c *call) {
		for i := range count {
			c.ports = append(c.ports, Port{p.Host + i, p.Container + i, p.Protocol, p.HostIP})
		}
	})
}

func (p Port) apply(c *call) { c.ports = append(c.ports, p) }

// Stock calls stock portmap in place of portmap-shim.
var Stock = Plugin(StockPortmap)

// DualStack gives the pod its IPv6 address too.
var DualStack Option = optionFunc(func(c *call) { c.dualStack = true })

// Plugin calls another binary.
func Plugin(path string) Option { return optionFunc(func(c *call) { c.plugin = path }) }

// Config sets keys of the request, given as JSON members: `"snat": false`.
// A null removes the key.
func Config(members string) Option {
	return optionFunc(func(c *call) { c.config = append(c.config, members) })
}

// Env sets a variable.
func Env(name, value string) Option {
	return optionFunc(func(c *call) { c.env = append(c.env, name+"="+value) })
}

// Stdin replaces the whole request.
func Stdin(text string) Option { return optionFunc(func(c *call) { c.stdin = &text }) }

// Via puts words, such as setpriv and its flags, before the command.
func Via(words ...string) Option {
	return optionFunc(func(c *call) { c.via = append(c.via, words...) })
}

// Add calls ADD, which must succeed.
func (n *Node) Add(pod *Pod, options ...Option) Reply {
	n.Helper()
	return n.Call(Add, pod, options...).OK()
}

// Del calls DEL, which must succeed.
func (n *Node) Del(pod *Pod, options ...Option) Reply {
	n.Helper()
	return n.Call(Del, pod, options...).OK()
}

// Call calls the plugin as a runtime does. GC and STATUS take a nil pod.
func (n *Node) Call(verb Verb, pod *Pod, options ...Option) Reply {
	n.Helper()
	return n.Start(verb, pod, options...).Wait()
}

// Start is Call without the wait.
func (n *Node) Start(verb Verb, pod *Pod, options ...Option) *Process {
	n.Helper()
	c := call{plugin: Shim, env: []string{"CNI_COMMAND=" + string(verb), "CNI_PATH=" + ProductDir + ":" + PeerDir}}
	if pod != nil {
		c.env = append(c.env, "CNI_CONTAINERID="+pod.ID, "CNI_NETNS="+pod.Netns, "CNI_IFNAME=eth0")
	}
	if n.Store == Nftables {
		c.config = append(c.config, `"backend": "nftables"`)
	}
	c.take(options)
	if c.stdin == nil {
		c.stdin = new(n.request(pod, c))
	}
	return n.spawn([]string{c.plugin}, c)
}

type object = map[string]json.RawMessage

func (n *Node) request(pod *Pod, c call) string {
	n.Helper()
	request := Decode[object](n, fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "type": %q}`, Network, filepath.Base(c.plugin)))
	for _, members := range c.config {
		maps.Copy(request, Decode[object](n, "{"+members+"}"))
	}
	if _, given := request["prevResult"]; !given && pod != nil {
		request["prevResult"] = pod.result(request["cniVersion"], c.dualStack)
	}
	if _, given := request["runtimeConfig"]; !given && c.ports != nil {
		request["runtimeConfig"], _ = json.Marshal(map[string][]Port{"portMappings": c.ports})
	}
	maps.DeleteFunc(request, func(_ string, value json.RawMessage) bool { return slices.Equal(value, []byte("null")) })
	text, err := json.Marshal(request)
	n.Must(err)
	return string(text)
}

// result is what an interface plugin would have returned for the pod.
func (p *Pod) result(version json.RawMessage, dualStack bool) json.RawMessage {
	ips := fmt.Sprintf(`{"version": "4", "interface": 0, "address": "%s/16"}`, p.IPv4)
	if dualStack {
		ips += fmt.Sprintf(`, {"version": "6", "interface": 0, "address": "%s/64"}`, p.IPv6)
	}
	return fmt.Appendf(nil, `{"cniVersion": %s, "interfaces": [{"name": "eth0", "sandbox": %q}], "ips": [%s]}`, version, p.Netns, ips)
}
