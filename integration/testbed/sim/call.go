package sim

import (
	"encoding/json"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// Request is an ADD, a CHECK or a DEL of an attachment that was plugged in at some time.
type Request struct {
	Verb testbed.Verb
	Attachment
	// Stock calls stock portmap in place of portmap-shim.
	Stock bool
	// Bare leaves out the namespace, the result and the ports, as containerd's second DEL does.
	Bare bool
}

// Call is a program that the runtime or the operator has started.
type Call struct {
	process *testbed.Process
	// succeeded is what the runtime does after exit status 0; nil for nothing.
	succeeded func()
}

// Wait waits for the call's end, and brings libcni's cache up to date.
func (c *Call) Wait() testbed.Reply {
	reply := c.process.Wait()
	if reply.Exit == 0 && c.succeeded != nil {
		c.succeeded()
	}
	return reply
}

// Abandon is what a runtime does at its deadline. It kills the call, and ignores
// a success that came just before. Wait must follow.
func (c *Call) Abandon() {
	c.succeeded = nil
	c.process.SendKill()
}

// Start calls the plugin. The keys are for this call alone, and are not cached.
func (h *Host) Start(r Request, keys ...string) *Call {
	pod := &testbed.Pod{ID: r.ContainerID()}
	options := []testbed.Option{
		testbed.Config(r.Network.With(keys...).Members()),
		testbed.Env("CNI_IFNAME", r.Link.Name),
	}
	if r.Stock {
		options = append(options, testbed.Stock)
	}
	result := "null"
	if !r.Bare {
		pod.Netns, result = h.plugged[r.key()].netns, h.plugged[r.key()].result
		for _, port := range r.Ports {
			options = append(options, port)
		}
	}
	options = append(options, testbed.Config(`"prevResult": `+result))

	c := &Call{}
	switch r.Verb {
	case testbed.Add:
		c.succeeded = func() { h.cache(r) }
	case testbed.Del:
		c.succeeded = func() { h.Uncache(r.Attachment) }
	}
	h.Self.Do(func() { c.process = h.node.Start(r.Verb, pod, options...) })
	return c
}

// StartGC sends the list of valid attachments, which is null if there is none, as libcni sends it.
func (h *Host) StartGC(network Network, valid []Attachment) *Call {
	var list []types.GCAttachment
	for _, a := range valid {
		list = append(list, types.GCAttachment{ContainerID: a.ContainerID(), IfName: a.Link.Name})
	}
	text, err := json.Marshal(list)
	h.node.Must(err)
	return h.StartGCWithoutList(network.With(fmt.Sprintf(`"cni.dev/valid-attachments": %s`, text)))
}

// StartGCWithoutList leaves it to the plugin to tell which attachments are gone.
func (h *Host) StartGCWithoutList(network Network) *Call {
	c := &Call{}
	network.Version = "1.1.0"
	request := testbed.Stdin(`{"type": "portmap-shim", ` + h.inStore(network).Members() + "}")
	h.Self.Do(func() { c.process = h.node.Start(testbed.GC, nil, request) })
	return c
}

// inStore adds the key that the testbed adds to each of its own requests.
func (h *Host) inStore(network Network) Network {
	if h.node.Store == testbed.Nftables {
		return network.With(`"backend": "nftables"`)
	}
	return network
}

// StartCommand runs portmap-shim as the operator's tool.
func (h *Host) StartCommand(words ...string) *Call {
	c := &Call{}
	h.Self.Do(func() { c.process = h.node.Spawn(append([]string{testbed.Shim}, words...)) })
	return c
}
