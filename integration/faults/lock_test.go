package faults

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// thisProcess is how a message names the test, which holds the locks.
const thisProcess = "PID 1 (faults.test)"

func TestAHeldLockFailsAddWithItsHolderAndChangesNoBackEnd(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Add(n.Ghost("first"), Map(9090, 80))
		defer n.HoldLock()()
		web := n.Ghost("web")

		reply := inTime(n, n.Call(Add, web, port80, brief, n.InContainer(LegacyOnly)), shortLimit)

		reply.Refused(tryAgain, "lock-timeout: ", XtablesLock, thisProcess, `raise "timeout"`)
		n.Lacks(n.Sh("nft list ruleset"), "cni_hostport")
		Equal(n, "a waiting child", n.Running("iptables-restore"), false)
		Equal(n, "pending teardowns", pendingCount(), 0)
	})
}

func TestAddAndDelWaitForALockThatIsReleased(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		for _, step := range []struct {
			verb Verb
			want Store
		}{{Add, Legacy}, {Del, nowhere}} {
			release := n.HoldLock()
			call := n.Start(step.verb, web, port80)
			eventually(n, "a restore waits", func() bool { return n.Running("--noflush") })
			release()
			Equal(n, "warnings", call.Wait().OK().Stderr, "")
			expectIn(n, web, step.want)
		}
	})
}

func TestDelUnderAHeldLockEndsInTimeAndLaterCallsDoNotWaitForIt(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		release := n.HoldLock()

		inTime(n, n.Del(web, brief), shortLimit)
		n.Contains(logged(n, "DEL could not clean up").Error, "lock-timeout: ", thisProcess, `raise "teardownTimeout"`)

		n.Add(n.Ghost("other"), Map(9090, 80), debug, Config(`"backend": "nftables"`))
		Equal(n, "what the ADD ran for the teardown", writer(n), "no restore")
		Equal(n, "why it is still pending", logged(n, "still pending").Cause, string(cause.LockTimeout))

		release()
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

// containernetworking/plugins#510
func TestAPortlessPodAndStatusNeverWaitForALock(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, plain := n.Ghost("web"), n.Ghost("plain")
		strand(n, web, port80)
		plain.IPv4 = web.IPv4
		defer n.HoldLock()()
		defer holdPluginLocks(n, 1)()

		for _, verb := range []Verb{Add, Check, Del, Status} {
			Equal(n, string(verb)+"'s warnings", n.Call(verb, plain, debug).OK().Stderr, "")
		}

		Equal(n, "what was run, and could wait", writer(n), "no restore")
		Equal(n, "why the teardown is still pending", logged(n, "still pending").Cause, string(cause.LockTimeout))
	})
}

// holdPluginLocks holds the first of the plugin's own locks, of which the very first is the node lock.
func holdPluginLocks(n *Node, count int64) (release func()) {
	n.Must(os.MkdirAll(runDir, 0o700))
	file, err := os.OpenFile(runDir+"/locks", os.O_RDWR|os.O_CREATE, 0o600)
	n.Must(err)
	n.Must(unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: count}))
	return func() { file.Close() }
}

func TestTheNodeLockIsNeededOnlyToMakeSharedChains(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Ghost("web")
		release := holdPluginLocks(n, 1)
		n.Call(Add, web, port80, brief).Refused(tryAgain, "lock-timeout: the node lock", thisProcess)
		release()
		n.Add(web, port80)

		defer holdPluginLocks(n, 1)()
		n.Add(n.Ghost("second"), Map(8081, 80))
		n.Del(web)
		expectIn(n, web, nowhere)
	})
}

func TestADelBehindItsOwnStuckAddStaysPending(t *testing.T) {
	Run(t, func(n *Node) {
		beforeRestore(n, "iptables", HungCommand)
		web := n.Ghost("web")
		add := n.Start(Add, web, port80)
		eventually(n, "the ADD hangs", func() bool { return n.Running(HungCommand) })

		inTime(n, n.Del(web, brief), shortLimit)

		n.Contains(logged(n, "DEL could not clean up").Error, "lock-timeout: ", fmt.Sprintf("PID %d (portmap-shim)", add.PID()))
		add.Kill()
		catchUp(n)
		Equal(n, "a record", exists(fileOf(recordsDir, web)), false)
	})
}

func TestABurstOnAColdNodeMakesEachSharedRuleOnce(t *testing.T) {
	Each(t, func(n *Node) {
		var pods []*Pod
		for i := range 24 {
			pods = append(pods, n.Ghost(fmt.Sprint("pod", i)))
		}
		burst := func(verb Verb, pods []*Pod) {
			var calls []*Process
			for i, pod := range pods {
				calls = append(calls, n.Start(verb, pod, Map(8000+i, 80), DualStack, Config(`"teardownTimeout": "60s"`)))
			}
			for _, call := range calls {
				Equal(n, string(verb)+"'s warnings", call.Wait().OK().Stderr, "")
			}
		}
		for _, verb := range []Verb{Add, Check, Del} {
			burst(verb, pods)
		}
		afterBurst := n.Rules(n.Store)

		n.ReloadFirewall()
		burst(Add, pods[:1])
		burst(Del, pods[:1])
		Equal(n, "the rules after a burst, against those after one pod", afterBurst, n.Rules(n.Store))
	})
}

func TestConcurrentDelsOfOnePodDoNotTripOverEachOther(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80.Run(500))
		var calls []*Process
		for range 20 {
			calls = append(calls, n.Start(Del, web, port80.Run(500), Config(`"teardownTimeout": "60s"`)))
		}
		for _, call := range calls {
			Equal(n, "warnings", call.Wait().OK().Stderr, "")
		}
		expectIn(n, web, nowhere)
		Equal(n, "pending teardowns", pendingCount(), 0)
	})
}
