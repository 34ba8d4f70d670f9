package bench

import (
	"fmt"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func (b *bench) webJob() job {
	return job{pod: b.Ghost("web"), ports: []testbed.Port{testbed.Map(8080, 80)}}
}

func udpJob(pod *testbed.Pod, count int) job {
	return job{pod: pod, ports: portRange(testbed.Map(20000, 20000).UDP(), count)}
}

func onePort(b *bench) {
	b.compare("one port", b.inTurns(41, b.webJob()))
}

func busyNode(b *bench) {
	b.addServices(b.Store, b.size(5000, 5))
	b.compare("one port beside 20,000 kube-proxy rules", b.inTurns(7, b.webJob()))
}

// addServices writes four rules for each Service, as kube-proxy does.
func (b *bench) addServices(store testbed.Store, count int) {
	b.KubeletUses(store)
	var chains, rules strings.Builder
	for i := range count {
		fmt.Fprintf(&chains, ":KUBE-SVC-%d - [0:0]\n", i)
		fmt.Fprintf(&rules, "-A KUBE-SERVICES -d 10.96.%d.%d/32 -p tcp --dport 443 -j KUBE-SVC-%d\n", i>>8, i&255, i)
		for endpoint := range 3 {
			fmt.Fprintf(&rules, "-A KUBE-SVC-%d -p tcp -m statistic --mode random --probability %.3f -j DNAT --to-destination 10.88.200.%d:8443\n",
				i, 1/float64(3-endpoint), 1+endpoint)
		}
	}
	b.restoreNAT(store, chains.String()+rules.String())
}

func (b *bench) restoreNAT(store testbed.Store, lines string) {
	b.Exec([]string{testbed.ToolDir + "/" + string(store) + "-restore", "--noflush"}, testbed.Stdin("*nat\n"+lines+"COMMIT\n")).OK()
}

func burst(b *bench) {
	var jobs []job
	for i := range b.size(110, 3) {
		jobs = append(jobs, job{pod: b.Ghost(fmt.Sprint("pod", i)), ports: []testbed.Port{testbed.Map(9000+i, 80)}})
	}
	b.compare("110 pods at once", b.inTurns(3, jobs...))
}

// manyPorts gives stock one round, which can take more than a minute.
func manyPorts(b *bench) {
	j := udpJob(b.Ghost("media"), b.size(1000, 3))
	times := b.inTurns(1, j)
	for range b.size(8, 0) {
		b.round(times, testbed.Shim, j)
	}
	b.compare("1,000 UDP ports", times)
}

func portGrowth(b *bench) {
	b.warmUp()
	pod, few, many := b.Ghost("media"), samples{}, samples{}
	for range b.size(5, 1) {
		b.round(few, testbed.Shim, udpJob(pod, b.size(1000, 2)))
		b.round(many, testbed.Shim, udpJob(pod, b.size(10000, 20)))
	}
	for _, verb := range verbs {
		b.grew("10,000 UDP ports, "+string(verb), many.median(testbed.Shim, verb), "1,000 ports", few.median(testbed.Shim, verb))
	}
}

func allPorts(b *bench) {
	count := b.size(65535, 20)
	j := job{pod: b.Pod("media", 1, count), ports: portRange(testbed.Map(1, 1).UDP(), count)}
	for _, verb := range verbs {
		took := b.together(testbed.Shim, verb, j)
		for _, port := range []int{1, count} {
			b.Client.Expect(testbed.UDP(port), map[testbed.Verb]string{testbed.Add: fmt.Sprint("media:", port), testbed.Del: testbed.Nobody}[verb])
		}
		result := map[bool]string{false: "works", true: "fails"}[b.Failed()]
		b.print(line{"65,535 UDP ports, " + string(verb), show(took), "", result})
	}
}

func memory(b *bench) {
	b.warmUp()
	pod := b.Ghost("media")
	for _, load := range []struct {
		name  string
		ports int
	}{{"one port", 1}, {"10,000 ports", b.size(10000, 20)}} {
		j := udpJob(pod, load.ports)
		add := b.peakBytes(testbed.Add, j)
		peak := float64(max(add, b.peakBytes(testbed.Del, j))) / (1 << 20)
		b.print(line{work: "peak memory, " + load.name, ours: fmt.Sprintf("%.1f MiB", peak)})
	}
}

func firstPacket(b *bench) {
	pod := b.sink()
	cost := func(plugin string, rounds int) (one, many time.Duration) {
		var costs [2][]time.Duration
		for range b.size(rounds, 1) {
			for i, count := range []int{1, b.size(10000, 20)} {
				j := job{pod: pod, ports: portRange(testbed.Map(30000, 1000), count)}
				b.together(plugin, testbed.Add, j)
				costs[i] = append(costs[i], max(b.firstPacketCost(pod, j.ports[0]), b.firstPacketCost(pod, j.ports[count-1])))
				b.together(testbed.Shim, testbed.Del, j) // stock's own would take long, and is not what is measured
			}
		}
		return median(costs[0]), median(costs[1])
	}
	one, many := cost(testbed.Shim, 7)
	stockOne, stockMany := cost(testbed.StockPortmap, 1)
	ratio := float64(many) / float64(one)
	b.print(line{
		"first packet, 10,000 mappings", show(many), "one mapping: " + show(one),
		fmt.Sprintf("%.2f times the cost (stock: %.1f)", ratio, float64(stockMany)/float64(stockOne)),
	})
}
