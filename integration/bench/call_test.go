package bench

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// rest comes before each timed call. The kernel frees deleted nftables rules in
// the background, and the next caller would pay for that.
const rest = 25 * time.Millisecond

var (
	verbs   = []testbed.Verb{testbed.Add, testbed.Del}
	plugins = []string{testbed.StockPortmap, testbed.Shim}
)

// job is a pod and the ports that it asks for.
type job struct {
	pod   *testbed.Pod
	ports []testbed.Port
	// result is the interface plugin's; empty for a plain one with the pod's IPv4 address.
	result string
}

// portRange is count mappings like the first, on consecutive ports.
func portRange(first testbed.Port, count int) (ports []testbed.Port) {
	for range count {
		ports = append(ports, first)
		first.Host, first.Container = first.Host+1, first.Container+1
	}
	return ports
}

// call is ready to start. Its streams are files in memory, so that all that is
// timed beside the plugin is one fork and one wait.
type call struct {
	words           []string
	attributes      syscall.ProcAttr
	request, output *os.File
}

func (b *bench) memoryFile(text string) *os.File {
	fd, err := unix.MemfdCreate("stream", unix.MFD_CLOEXEC)
	b.Must(err)
	file := os.NewFile(uintptr(fd), "stream")
	_, err = file.WriteAt([]byte(text), 0)
	b.Must(err)
	return file
}

func (b *bench) backendKey() string {
	if b.Store == testbed.Nftables {
		return `"backend": "nftables", `
	}
	return ""
}

func (b *bench) prepare(verb testbed.Verb, j job, words ...string) *call {
	mappings, err := json.Marshal(j.ports)
	b.Must(err)
	result := cmp.Or(j.result, fmt.Sprintf(
		`{"cniVersion": "1.1.0", "interfaces": [{"name": "eth0", "sandbox": %q}], "ips": [{"interface": 0, "address": "%s/16"}]}`, j.pod.Netns, j.pod.IPv4))
	c := &call{words: words, output: b.memoryFile(""), request: b.memoryFile(fmt.Sprintf(
		`{"cniVersion": "1.1.0", "name": %q, "type": "portmap", %s"runtimeConfig": {"portMappings": %s}, "prevResult": %s}`,
		testbed.Network, b.backendKey(), mappings, result))}
	c.attributes = syscall.ProcAttr{
		Files: []uintptr{c.request.Fd(), c.output.Fd(), c.output.Fd()},
		Env: []string{
			"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "CNI_PATH=" + testbed.PeerDir, "CNI_COMMAND=" + string(verb),
			"CNI_CONTAINERID=" + j.pod.ID, "CNI_NETNS=" + j.pod.Netns, "CNI_IFNAME=eth0",
		},
	}
	return c
}

func (b *bench) start(c *call) int {
	pid, err := syscall.ForkExec(c.words[0], c.words, &c.attributes)
	b.Must(err)
	return pid
}

// wait returns how a child ended; any child for -1.
func (b *bench) wait(pid int) (status unix.WaitStatus, usage unix.Rusage) {
	_, err := unix.Wait4(pid, &status, 0, &usage)
	b.Must(err)
	return status, usage
}

// finish closes the call's files, and says how it failed, if it did.
func (c *call) finish(status unix.WaitStatus) error {
	defer c.request.Close()
	defer c.output.Close()
	if status == 0 {
		return nil
	}
	said, _ := io.ReadAll(io.NewSectionReader(c.output, 0, 2000)) // the status says that it failed
	return fmt.Errorf("%s: status %#x: %s", c.words, status, said)
}

// together starts a call for each job at once, and times them to the last one's end.
func (b *bench) together(plugin string, verb testbed.Verb, jobs ...job) time.Duration {
	var calls []*call
	for _, j := range jobs {
		calls = append(calls, b.prepare(verb, j, plugin))
	}
	pids, statuses := make([]int, len(calls)), make([]unix.WaitStatus, len(calls))
	time.Sleep(rest)
	began := time.Now()
	for i, c := range calls {
		pids[i] = b.start(c)
	}
	for i, pid := range pids {
		statuses[i], _ = b.wait(pid)
	}
	took := time.Since(began)

	for i, c := range calls {
		err := c.finish(statuses[i])
		// Stock loses races with itself. A runtime would call again, and that is left out of stock's time.
		if err != nil && plugin == testbed.StockPortmap && len(jobs) > 1 {
			b.Logf("stock needed a second call: %v", err)
			b.together(plugin, verb, jobs[i])
		} else {
			b.Must(err)
		}
	}
	b.checkRules(verb, jobs...)
	return took
}

// checkRules wants exactly the jobs' ports after ADD, and nothing of their pods after DEL.
func (b *bench) checkRules(verb testbed.Verb, jobs ...job) {
	type forward struct {
		container, address string
		testbed.Port
	}
	missing, ours := map[forward]bool{}, map[string]bool{}
	for _, j := range jobs {
		ours[j.pod.ID] = true
		for _, port := range j.ports {
			missing[forward{j.pod.ID, j.pod.IPv4, port}] = true
		}
	}
	listing := b.ListNAT(b.Store)
	if verb == testbed.Del {
		for _, trace := range listing.Traces {
			if ours[trace.Container] || trace.Container == "" {
				b.Fatalf("DEL left %+v", trace)
			}
		}
		return
	}
	for _, f := range listing.Forwards {
		found := forward{f.Of.Container, f.Of.Address.String(), f.Port}
		if ours[found.container] && !missing[found] {
			b.Fatalf("ADD wrote %+v twice, or unasked", found)
		}
		delete(missing, found)
	}
	if len(missing) > 0 {
		b.Fatalf("ADD left out %d ports", len(missing))
	}
}

// samples are the times of each plugin and verb.
type samples map[[2]string][]time.Duration

func (s samples) median(plugin string, verb testbed.Verb) time.Duration {
	return median(s[[2]string{plugin, string(verb)}])
}

// round has a plugin add the jobs, and delete them.
func (b *bench) round(times samples, plugin string, jobs ...job) {
	for _, verb := range verbs {
		key := [2]string{plugin, string(verb)}
		times[key] = append(times[key], b.together(plugin, verb, jobs...))
	}
}

// warmUp leaves one pod of each plugin, so that no timed call makes the shared chains.
func (b *bench) warmUp() {
	for i, plugin := range plugins {
		b.together(plugin, testbed.Add, job{pod: b.Ghost(fmt.Sprint("warm", i)), ports: []testbed.Port{testbed.Map(7000+i, 80)}})
	}
}

func (b *bench) inTurns(rounds int, jobs ...job) samples {
	b.warmUp()
	times := samples{}
	for range b.size(rounds, 1) {
		for _, plugin := range plugins {
			b.round(times, plugin, jobs...)
		}
	}
	return times
}

// peakBytes is the most memory that the plugin, or a program that it ran, held.
//
// A child of this process would inherit its peak. So setsid, which is small,
// forks the plugin and exits, and the orphan falls to this process, PID 1.
func (b *bench) peakBytes(verb testbed.Verb, j job) int64 {
	c := b.prepare(verb, j, "/usr/bin/setsid", "--fork", testbed.Shim)
	b.wait(b.start(c))
	status, usage := b.wait(-1)
	b.Must(c.finish(status))
	b.checkRules(verb, j)
	return usage.Maxrss << 10
}
