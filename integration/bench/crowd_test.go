package bench

import (
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// crowd is many running pods, each with a namespace, a link and one host port.
type crowd struct {
	*bench
	node *wire.Netns
	jobs []job
	// kill has, for each pod ever started, what takes its link and its namespace away.
	kill []func()
}

const (
	podsPerBridge = 250
	confDir       = "/run/net.d"
)

func (b *bench) newCrowd() *crowd {
	c := &crowd{bench: b, node: wire.Open(b.T, "/proc/self/ns/net")}
	b.WriteFile(confDir+"/pods.conflist", fmt.Sprintf(
		`{"cniVersion": "1.1.0", "name": %q, "plugins": [{"type": "bridge"}, {"type": "portmap-shim", %s"capabilities": {"portMappings": true}}]}`,
		testbed.Network, b.backendKey()), 0o644)
	return c
}

// newPod starts a pod, and leaves its ADD to the caller.
func (c *crowd) newPod() job {
	i := len(c.kill)
	link := wire.Link{Bridge: wire.Bridge(1 + i/podsPerBridge), Host: 2 + i%podsPerBridge, Name: "eth0", IPv4: wire.DefaultRoute}
	if i%podsPerBridge == 0 {
		c.node.AddBridge(link.Bridge)
	}
	netns := wire.NewNetns(c.T, fmt.Sprint("/run/netns/pod", i))
	netns.Sysctl("net.ipv6.conf.default.disable_ipv6", "1") // or it would announce itself to all the others
	c.node.Plug(netns, link)
	c.kill = append(c.kill, func() {
		c.node.Unplug(link)
		netns.Close()
	})
	pod := &testbed.Pod{ID: fmt.Sprintf("%064x", i), IPv4: link.Addresses()[0].Addr().String(), Place: testbed.Place{Netns: netns.Path}}
	return job{pod: pod, ports: []testbed.Port{testbed.Map(9000+i, 80)}, result: link.Result(netns, "1.1.0")}
}

// deadPod adds a pod, which then dies with no DEL.
func (c *crowd) deadPod() job {
	j := c.newPod()
	c.untimed(testbed.Add, []job{j})
	c.kill[len(c.kill)-1]()
	return j
}

func (c *crowd) growTo(count int) {
	before := len(c.jobs)
	for len(c.jobs) < count {
		c.jobs = append(c.jobs, c.newPod())
	}
	c.untimed(testbed.Add, c.jobs[before:])
	c.checkRules(testbed.Add, c.jobs...)
}

// untimed makes a call for each job, as many at once as there are cores.
func (b *bench) untimed(verb testbed.Verb, jobs []job) {
	for batch := range slices.Chunk(jobs, runtime.NumCPU()) {
		running := map[int]*call{}
		for _, j := range batch {
			c := b.prepare(verb, j, testbed.Shim)
			running[b.start(c)] = c
		}
		for pid, c := range running {
			status, _ := b.wait(pid)
			b.Must(c.finish(status))
		}
	}
}

func (c *crowd) command(words ...string) testbed.Reply {
	time.Sleep(rest)
	return c.Command(append(words, "--conf-dir", confDir)...).OK()
}

// list must show every pod as live.
func (c *crowd) list() time.Duration {
	reply, live := c.command("list", "--json"), 0
	for _, row := range testbed.Decode[[]struct{ State string }](c.Node, reply.Stdout) {
		if row.State == "live" {
			live++
		}
	}
	if live != len(c.jobs) {
		c.Fatalf("%d of %d pods are live in %s", live, len(c.jobs), reply)
	}
	return reply.Took
}

// doctor must find no error.
func (c *crowd) doctor() time.Duration {
	return c.command("doctor", "--bin-dir", testbed.ProductDir+","+testbed.PeerDir).Took
}

func (b *bench) medianOf(rounds int, measure func() time.Duration) time.Duration {
	times := make([]time.Duration, b.size(rounds, 1))
	for i := range times {
		times[i] = measure()
	}
	return median(times)
}
