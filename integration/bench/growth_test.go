package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/utils"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func reload(b *bench) {
	c := b.newCrowd()
	repairOf := func(pods int) time.Duration {
		c.growTo(pods)
		return b.medianOf(5, func() time.Duration {
			b.ReloadFirewall()
			took := c.command("repair").Took
			b.checkRules(testbed.Add, c.jobs...)
			return took
		})
	}
	few := repairOf(b.size(25, 1))
	b.grew("repair after a reload, 250 pods", repairOf(b.size(250, 3)), "25 pods", few)
}

func manyPods(b *bench) {
	c := b.newCrowd()
	extra := c.newPod()
	type figures struct {
		list, doctor time.Duration
		calls        samples
	}
	beside := func(pods int) figures {
		c.growTo(pods)
		f := figures{b.medianOf(3, c.list), b.medianOf(3, c.doctor), samples{}}
		for range b.size(5, 1) {
			b.round(f.calls, testbed.Shim, extra)
		}
		return f
	}
	one, few, many := beside(1), beside(b.size(250, 2)), beside(b.size(2500, 3))
	b.grew("list, 2,500 pods", many.list, "250 pods", few.list)
	b.grew("doctor, 2,500 pods", many.doctor, "250 pods", few.doctor)
	for _, verb := range verbs {
		b.grew("one port beside 250 pods, "+string(verb), few.calls.median(testbed.Shim, verb), "one pod", one.calls.median(testbed.Shim, verb))
		b.grew("one port beside 2,500 pods, "+string(verb), many.calls.median(testbed.Shim, verb), "250 pods", few.calls.median(testbed.Shim, verb))
	}
}

// manyPending has real DELs fail, in the only store that cannot be written without a binary.
func manyPending(b *bench) {
	portless := job{pod: b.Pod("portless")}
	b.KubeletUses(b.Store)
	b.warmUp()
	add := func() time.Duration {
		call := b.prepare(testbed.Add, portless, testbed.Shim)
		time.Sleep(rest)
		began := time.Now()
		status, _ := b.wait(b.start(call))
		took := time.Since(began)
		b.Must(call.finish(status))
		return took
	}
	none := b.medianOf(21, add)

	// One restore writes the rules that stock would have, since its ADDs would take an hour.
	var jobs []job
	var chains, rules strings.Builder
	for i := range b.size(5000, 3) {
		pod := &testbed.Pod{ID: fmt.Sprintf("%064x", i), IPv4: fmt.Sprintf("10.88.%d.%d", 100+i/250, 1+i%250)}
		jobs = append(jobs, job{pod: pod, ports: []testbed.Port{testbed.Map(9000+i, 80)}})
		chain := utils.MustFormatChainNameWithPrefix(testbed.Network, pod.ID, "DN-")
		fmt.Fprintf(&chains, ":%s - [0:0]\n", chain)
		fmt.Fprintf(&rules, "-A CNI-HOSTPORT-DNAT -p tcp -m comment --comment %q -m multiport --dports %d -j %s\n",
			fmt.Sprintf("dnat name: %q id: %q", testbed.Network, pod.ID), 9000+i, chain)
		fmt.Fprintf(&rules, "-A %s -p tcp --dport %d -j DNAT --to-destination %s:80\n", chain, 9000+i, pod.IPv4)
	}
	b.restoreNAT(b.Store, chains.String()+rules.String())
	b.Install(testbed.Broken)
	b.untimed(testbed.Del, jobs)

	many := b.medianOf(21, add)
	if pending, _ := filepath.Glob(testbed.DataDir + "/pending/*.json"); len(pending) != len(jobs) {
		b.Fatalf("%d teardowns are pending, want %d", len(pending), len(jobs))
	}
	b.grew("no port beside 5,000 pending teardowns, ADD", many, "none pending", none)
}

// busyWriter times the commands that read the whole node while its largest table keeps changing.
func busyWriter(b *bench) {
	b.addServices(testbed.IptablesNFT, b.size(25000, 5))
	c := b.newCrowd()
	c.growTo(b.size(110, 2))
	var valid []types.GCAttachment
	for _, j := range c.jobs {
		valid = append(valid, types.GCAttachment{ContainerID: j.pod.ID, IfName: "eth0"})
	}
	list, err := json.Marshal(valid)
	b.Must(err)

	report := func(name string, measure func(commitEvery time.Duration) time.Duration) {
		quiet := b.medianOf(3, func() time.Duration { return measure(time.Hour) })
		busy := b.medianOf(3, func() time.Duration { return measure(50 * time.Millisecond) })
		b.grew(name+", 110 pods beside 100,000 rules and a commit every 50 ms", busy, "no commits", quiet)
	}
	// The system's tools cannot list the rules beside the writer, so it stops before they check.
	removingOnePod := func(run func() testbed.Reply) func(time.Duration) time.Duration {
		return func(commitEvery time.Duration) time.Duration {
			dead := c.deadPod()
			stop := b.keepCommitting(commitEvery)
			took := run().Took
			stop()
			b.checkRules(testbed.Del, dead)
			return took
		}
	}
	report("list", func(commitEvery time.Duration) time.Duration {
		defer b.keepCommitting(commitEvery)()
		return c.list()
	})
	report("repair", removingOnePod(func() testbed.Reply { return c.command("repair") }))
	report("GC", removingOnePod(func() testbed.Reply {
		return b.Call(testbed.GC, nil, testbed.Config(`"cni.dev/valid-attachments": `+string(list))).OK()
	}))
	b.checkRules(testbed.Add, c.jobs...)
}

// keepCommitting rewrites one chain of iptables-nft's nat table at each interval, until stop is called.
func (b *bench) keepCommitting(interval time.Duration) (stop func()) {
	conn, err := nftables.New(nftables.AsLasting())
	b.Must(err)
	chain := &nftables.Chain{Name: "KUBE-SVC-0", Table: &nftables.Table{Name: "nat", Family: nftables.TableFamilyIPv4}}
	ctx, cancel := context.WithCancel(b.Context())
	ended := make(chan error)
	go func() {
		var err error
		for tick := time.Tick(interval); err == nil && ctx.Err() == nil; {
			select {
			case <-tick:
				conn.FlushChain(chain)
				conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: []expr.Any{&expr.Counter{}}})
				err = conn.Flush()
			case <-ctx.Done():
			}
		}
		ended <- err
	}()
	return func() {
		cancel()
		b.Must(<-ended)
		b.Must(conn.CloseLasting())
	}
}
