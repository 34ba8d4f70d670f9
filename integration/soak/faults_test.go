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

// run starts the calls together, and applies their ends to the model.
func (s *soak) run(w weather, calls ...*call) {
	under := conditions{store: s.Store, alone: len(calls) == 1, hurried: w == stuckLock || w == deadlines || w == hang, broken: s.broken != "" || w == upgrade || w == hang}
	s.tally[string(w)]++
	var span time.Duration
	for _, c := range calls {
		span += max(s.usual[c.kind], time.Millisecond)
	}
	moment := time.Duration(s.dice.Float64() * float64(span))
	var keys []string
	if w == hang {
		keys = append(keys, timeouts(hangTimeout))
		defer s.hangBinaries()()
	} else if under.hurried {
		keys = append(keys, timeouts(moment+time.Millisecond))
	}
	release := func() {}
	if w == briefLock || w == stuckLock {
		release = s.HoldLock()
	}

	running, doomed := make([]*sim.Call, len(calls)), make([]bool, len(calls))
	for i, c := range calls {
		// Repair takes no deadline from its caller, so it would outwait a stuck lock.
		doomed[i] = w == kills && (under.alone || s.dice.OneIn(2)) || w == stuckLock && c.kind == repairKind
		running[i] = c.start(keys...)
		// Repair looks long before it writes, so a call that starts with it is over by then.
		if lead := s.dice.Float64(); c.kind == repairKind && i < len(calls)-1 {
			time.Sleep(time.Duration(lead * float64(s.usual[repairKind])))
		}
	}
	if w != calm {
		time.Sleep(moment)
	}
	switch w {
	case briefLock:
		release()
	case upgrade:
		s.flipBinaries()
	}
	replies := make([]testbed.Reply, len(calls))
	for i := range calls {
		if doomed[i] {
			running[i].Abandon()
		}
	}
	for i, c := range calls {
		replies[i] = running[i].Wait()
		s.count(c.kind, "%s (%s, one of %d): exit %d %s", c.detail, w, len(calls), replies[i].Exit, oneLine(replies[i], c))
	}
	release()
	s.turn++
	if !slices.Contains(doomed, true) {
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
	for i, c := range calls {
		if c.kind == repairKind && (doomed[i] || !under.ideal()) {
			s.allowForHalfARepair(doomed[i] || under.broken)
		}
		if c.kind == string(testbed.Add) && (doomed[i] || !under.ideal()) {
			s.allowForHalfAMove(c.subject)
		}
	}
	// A runtime answers a killed call with a DEL at once, while that call's child may still run.
	if i := slices.Index(doomed, true); i >= 0 && calls[i].subject != nil && s.dice.OneIn(2) {
		s.run(calm, s.del(calls[i].subject))
	}
	s.reapOrphans()
}

func timeouts(limit time.Duration) string {
	return fmt.Sprintf(`"timeout": "%dms", "teardownTimeout": "%[1]dms"`, limit.Milliseconds())
}

// allowForHalfARepair follows a repair that was killed, or had to leave some pods
// to other calls. It may have stopped between two stores, or between two of the
// pods that it was sending behind one that is out of order.
func (s *soak) allowForHalfARepair(cutShort bool) {
	s.halfRepaired = true
	for _, a := range s.attachments {
		a.doubled = a.doubled || cutShort
	}
	outOfOrder := s.those(func(a *attachment) bool {
		// The records of ADDs that ran together need not be in the order of their rules.
		return a.unranked || slices.ContainsFunc(s.attachments, func(b *attachment) bool { return b != a && b.turn == a.turn && a.contests(b) })
	})
	for _, a := range s.attachments {
		a.strays = a.strays || a.flushed && cutShort
		a.unranked = slices.ContainsFunc(outOfOrder, func(newer *attachment) bool { return newer.turn >= a.turn })
	}
}

// allowForHalfAMove follows an ADD that may have copied its container's other
// networks to its own store, and had no chance to remove them from theirs.
func (s *soak) allowForHalfAMove(added *attachment) {
	for _, sibling := range s.ofContainer(added.id) {
		isIn := func(store testbed.Store) bool {
			return slices.ContainsFunc(s.list(store).Forwards, func(f testbed.ListedForward) bool { return s.owner(f.Of) == sibling })
		}
		if sibling != added && s.Store != testbed.Nftables && isIn(testbed.Nftables) && isIn(s.Store) {
			sibling.strays = true
		}
	}
}

func oneLine(reply testbed.Reply, c *call) string {
	if reply.Exit == 0 && c.kind != repairKind {
		return ""
	}
	return strings.Join(strings.Fields(reply.Stdout), " ")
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

// count notes an event, and counts it for the summary.
func (s *soak) count(kind, format string, values ...any) {
	s.tally[kind]++
	s.note("%s %s", kind, fmt.Sprintf(format, values...))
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
	s.WriteFile(confDir(testbed.Hung)+"/pods.conf", `{"cniVersion": "1.1.0", "name": "pods", "type": "portmap-shim", `+timeouts(hangTimeout)+"}", 0o644)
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
	a.recorded, a.muddled = false, true
	// Only the record names the earlier rules that an ADD could not remove.
	a.unannounced = a.unannounced || a.isLive() && a.strays
	// Either file may be absent.
	if _ = os.Truncate(a.file("pending"), length); s.dice.OneIn(2) {
		s.count("delete record", "%s", a)
		_ = os.Remove(a.file("records"))
	} else {
		s.count("truncate record", "%s", a)
		_ = os.Truncate(a.file("records"), length)
	}
}
