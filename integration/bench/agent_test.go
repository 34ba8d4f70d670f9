package bench

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// agentReload times the way from the start of a reload until the agent has restored every pod.
func agentReload(b *bench) {
	c := b.newCrowd()
	c.growTo(b.size(250, 2))
	a := b.StartAgent("--conf-dir", confDir).AwaitReady()
	restored := func() float64 { return a.Metric("repairs_total", `action="restore"`, `outcome="success"`) }
	took := b.medianOf(5, func() time.Duration {
		time.Sleep(time.Duration(b.size(4, 0)) * time.Second) // or the agent would take it for a fight
		before, began := restored(), time.Now()
		b.ReloadFirewall()
		a.Await("the restores", func() bool { return restored() >= before+float64(len(c.jobs)) })
		took := time.Since(began)
		b.checkRules(testbed.Add, c.jobs...)
		return took
	})
	b.print(line{"the agent after a reload, 250 pods", show(took), "", ""})
}

// agentIdle measures for long enough to cover two routine passes.
func agentIdle(b *bench) {
	b.DeployStock()
	c := b.newCrowd()
	c.growTo(b.size(110, 2))
	a := b.SpawnAgent([]string{"--install", "--conf-dir", confDir, "--bin-dir", testbed.DeployedBinDir}).AwaitReady()
	measure := func(work string, seconds int) {
		time.Sleep(time.Duration(b.size(5, 0)) * time.Second)
		before, began := b.processTime(a.PID()), time.Now()
		time.Sleep(time.Duration(b.size(seconds, 0)) * time.Second)
		share := 100 * float64(b.processTime(a.PID())-before) / float64(time.Since(began))
		peak := b.Sh(fmt.Sprintf(`awk '/^VmHWM/ { printf "%%d", $2 / 1024 }' /proc/%d/status`, a.PID()))
		b.print(line{work, fmt.Sprintf("%.2f%% of a core, at most %s MiB", share, peak), "", ""})
	}
	measure("the idle agent with --install, 110 pods", 120)

	b.addServices(testbed.IptablesNFT, b.size(5000, 5))
	stop := b.keepCommitting(50 * time.Millisecond)
	measure("the same beside 20,000 rules and a commit every 50 ms", 30)
	stop()
	b.checkRules(testbed.Add, c.jobs...)
	a.Stop().OK()
}

// processTime is the CPU time of a process and of the children that it has waited for.
func (b *bench) processTime(pid int) time.Duration {
	ticks, err := strconv.Atoi(strings.TrimSpace(b.Sh(fmt.Sprintf(`awk '{ print $14 + $15 + $16 + $17 }' /proc/%d/stat`, pid))))
	b.Must(err)
	return time.Duration(ticks) * 10 * time.Millisecond
}
