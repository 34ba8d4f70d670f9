package soak

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// weather is what happens to the node while a step's calls run.
type weather string

const (
	calm weather = "calm"
	// kills end some of the calls with SIGKILL.
	kills weather = "kills"
	// briefLock holds the xtables lock for less time than the calls have.
	briefLock weather = "brief lock"
	// stuckLock holds it until the calls have run out of time.
	stuckLock weather = "stuck lock"
	// deadlines are so short that they fall inside the calls.
	deadlines weather = "deadlines"
	// upgrade breaks or mends the binaries under the calls.
	upgrade weather = "upgrade"
	// hang has every iptables command hang.
	hang weather = "hang"
)

// delWatchdog is the least time after which a DEL gives up wherever it is.
const delWatchdog = 200 * time.Millisecond

// longestBriefLock is well below the half second that a call waits for work other than its own.
const longestBriefLock = 150 * time.Millisecond

// hangTimeout is the time that calls have while iptables hangs.
const hangTimeout = 300 * time.Millisecond

func (s *soak) anyWeather() weather {
	return sim.Urn[weather]{}.With(60, calm).With(20, kills).With(5, briefLock).With(4, stuckLock).
		With(6, deadlines).With(4, upgrade).With(2, hang).Pick(s.dice)
}

// conditions are what a call had to cope with.
type conditions struct {
	store                  testbed.Store
	alone, hurried, broken bool
}

// canRemove is true in nftables and iptables-nft even with no binary.
func (c conditions) canRemove() bool { return !c.hurried && (!c.broken || c.store != testbed.Legacy) }

// ideal leaves a call no reason to pass over any work.
func (c conditions) ideal() bool { return c.alone && !c.hurried && !c.broken }

// run starts the calls together, applies their ends to the model, and verifies the node.
func (s *soak) run(w weather, calls ...*call) {
	s.tally[string(w)]++
	under := conditions{
		store:   s.Store,
		alone:   len(calls) == 1,
		hurried: w == stuckLock || w == hang || w == deadlines && slices.ContainsFunc(calls, takesDeadline),
		broken:  s.broken != "" || w == upgrade || w == hang,
	}
	doomed := make([]bool, len(calls))
	for i, c := range calls {
		doomed[i] = w == kills && (under.alone || s.dice.OneIn(2)) || w == stuckLock && !takesDeadline(c)
	}
	killed := slices.Index(doomed, true)
	unhindered := under.ideal() && killed < 0
	if unhindered && calls[0].before != nil {
		calls[0].before()
	}

	replies := s.play(w, calls, doomed)
	for i, c := range calls {
		s.count(string(c.kind), "%s (%s, one of %d): %s", c.detail, w, len(calls), summary(c, replies[i], doomed[i]))
	}
	if killed < 0 {
		s.reapOrphans()
	}
	for i, c := range calls {
		// A call that ended before its kill counts as killed, so that timing does not steer the run.
		if !doomed[i] {
			c.ended(replies[i], under)
		} else if replies[i].Exit < 0 {
			s.tally["killed in flight"]++
		}
		if w == calm && under.alone {
			s.usual[c.kind] = (3*s.usual[c.kind] + replies[i].Took) / 4
		}
	}
	if !under.alone && w != calm {
		s.ranAtOnce = append(s.ranAtOnce, calls...)
	}
	// A runtime answers a killed call with a DEL at once, while that call's child may still run.
	if killed >= 0 && calls[killed].subject != nil && s.dice.OneIn(2) {
		s.turn++
		s.run(calm, s.del(calls[killed].subject))
		return
	}
	s.reapOrphans()
	s.endTurn()
	if unhindered && calls[0].after != nil {
		calls[0].after()
	}
}

// allowForBusyPods follows calls that ran at once and were hindered. One may have put a pod into nftables, and been
// unable to wait for another that had the lock of a newer pod in iptables. Only a later call can put that one first.
func (s *soak) allowForBusyPods() {
	calls := s.ranAtOnce
	s.ranAtOnce = nil
	inIptables, inNftables := s.listedRules(s.Store), s.listedRules(testbed.Nftables)
	for _, c := range calls {
		if c.subject == nil {
			continue
		}
		for _, a := range s.ofContainer(c.subject.name) {
			for rival := range inNftables {
				isContested := func(r rule) bool { return inIptables[r] > 0 && inNftables[r] == 0 && r.contests(rival) }
				a.unranked = a.unranked || slices.ContainsFunc(a.rulesFor(a.versions...), isContested)
			}
		}
	}
}

// takesDeadline is false of repair, which goes by the conflists, and would outwait a stuck lock.
func takesDeadline(c *call) bool { return c.kind != repairKind }

// play runs the calls in the weather, which strikes at a random moment of their usual time.
func (s *soak) play(w weather, calls []*call, doomed []bool) (replies []testbed.Reply) {
	var span time.Duration
	for _, c := range calls {
		span += max(s.usual[c.kind], time.Millisecond)
	}
	moment := time.Duration(s.dice.Float64() * float64(span))
	var keys []string
	switch w {
	case hang:
		keys = append(keys, timeouts(hangTimeout))
		defer s.hangBinaries()()
	case stuckLock, deadlines:
		keys = append(keys, timeouts(moment+time.Millisecond))
	}
	switch w {
	case briefLock:
		release := s.HoldLock()
		defer release()
		time.AfterFunc(min(moment, longestBriefLock), release)
	case stuckLock:
		defer s.HoldLock()()
	}

	var running []*sim.Call
	for i, c := range calls {
		running = append(running, c.start(keys...))
		// Repair looks long before it writes, so a call that starts with it is over by then.
		if lead := s.dice.Float64(); c.kind == repairKind && i < len(calls)-1 {
			time.Sleep(time.Duration(lead * float64(s.usual[repairKind])))
		}
	}
	if w != calm {
		time.Sleep(moment)
	}
	if w == upgrade {
		s.flipBinaries()
	}
	for i, c := range running {
		if doomed[i] {
			c.Abandon()
		}
	}
	for _, c := range running {
		replies = append(replies, c.Wait())
	}
	return replies
}

func timeouts(limit time.Duration) string {
	return fmt.Sprintf(`"timeout": "%dms", "teardownTimeout": "%[1]dms"`, limit.Milliseconds())
}

func summary(c *call, reply testbed.Reply, doomed bool) string {
	text := fmt.Sprint("exit ", reply.Exit)
	if doomed {
		text = "killed, " + text
	}
	if reply.Exit != 0 || c.kind == repairKind {
		text += " " + strings.Join(strings.Fields(reply.Stdout), " ")
	}
	return text
}

// reapOrphans waits for the programs that outlive a call, which fall to PID 1.
func (s *soak) reapOrphans() {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		if pid, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); err == unix.ECHILD {
			return
		} else if pid == 0 {
			time.Sleep(2 * time.Millisecond)
		}
	}
	s.Fatalf("a program still runs a minute after its call ended:\n%s", s.Sh(`cat /proc/[0-9]*/cmdline | tr '\0' ' '`))
}

func (s *soak) unusableSbins() []testbed.Sbin {
	if s.Store == testbed.Legacy {
		return []testbed.Sbin{testbed.Broken, testbed.Empty, testbed.NFTOnly}
	}
	return []testbed.Sbin{testbed.Broken, testbed.Empty, testbed.LegacyOnly}
}

func sbinFolder(sbin testbed.Sbin) string { return "/run/soak/" + string(sbin) }

// prepareFaults fills a folder for each unusable sbin, so that one mount swaps it in.
func (s *soak) prepareFaults() {
	for _, sbin := range append(s.unusableSbins(), testbed.Hung) {
		s.Must(os.MkdirAll(sbinFolder(sbin), 0o755))
		s.Must(unix.Mount(sbinFolder(sbin), "/usr/sbin", "", unix.MS_BIND, ""))
		s.Install(sbin)
		s.Must(unix.Unmount("/usr/sbin", 0))
	}
	// Repair takes its deadlines from the conflists.
	network := networkNamed(testbed.Network).With(`"type": "portmap-shim"`, timeouts(hangTimeout))
	s.WriteFile(confDir(testbed.Hung)+"/pods.conf", "{"+network.Members()+"}", 0o644)
	s.startKubelet()
}

func confDir(sbin testbed.Sbin) string { return "/run/soak/net.d-" + string(sbin) }

func (s *soak) hangBinaries() (mend func()) {
	before := s.broken
	s.broken = testbed.Hung
	s.Must(unix.Mount(sbinFolder(testbed.Hung), "/usr/sbin", "", unix.MS_BIND, ""))
	return func() {
		s.broken = before
		s.Must(unix.Unmount("/usr/sbin", unix.MNT_DETACH))
	}
}

// startKubelet pins the node's mode, whichever binaries there are.
func (s *soak) startKubelet() {
	if s.Store != testbed.Nftables {
		s.KubeletUses(s.Store)
	}
}

func (s *soak) flipBinaries() {
	if s.broken != "" {
		s.count("mend", "the binaries")
		s.broken = ""
		s.Must(unix.Unmount("/usr/sbin", unix.MNT_DETACH))
		return
	}
	s.broken = sim.OneOf(s.dice, s.unusableSbins()...)
	s.count("break", "the binaries: %s", s.broken)
	s.Must(unix.Mount(sbinFolder(s.broken), "/usr/sbin", "", unix.MS_BIND, ""))
}

// damageFile deletes or truncates a record, and truncates a pending teardown's mark.
func (s *soak) damageFile() {
	a, length := sim.OneOf(s.dice, s.attachments...), int64(s.dice.IntN(60))
	if a == nil {
		return
	}
	a.recorded = false
	// Only a record says that an ADD was repeated, or was a join. Without one, the pod is as old as its interface.
	if a.runs() {
		a.age = sim.Age{Earliest: a.started, Latest: max(a.age.Latest, a.joined)}
	}
	for r, stale := range s.stale {
		stale.onFile = stale.onFile && !a.owns(r)
	}
	// Either file may be absent.
	if _ = os.Truncate(a.file("pending"), length); s.dice.OneIn(2) {
		s.count("delete record", "%s", a)
		_ = os.Remove(a.file("records"))
	} else {
		s.count("truncate record", "%s", a)
		_ = os.Truncate(a.file("records"), length)
	}
}
