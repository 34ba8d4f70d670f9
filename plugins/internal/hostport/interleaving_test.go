package hostport_test

import (
	"context"
	"io"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// interrupted is a store whose caller dies at its first commit, which it leaves undone.
type interrupted struct {
	hostport.Backend
	hostport.Ruleset
	hostport.Transaction
}

func (s *interrupted) Read(ctx context.Context, family xtables.Family, query hostport.Query) (_ hostport.Ruleset, err error) {
	s.Ruleset, err = s.Backend.Read(ctx, family, query)
	return s, err
}

func (s *interrupted) Prepare(change hostport.Change) (_ hostport.Transaction, err error) {
	s.Transaction, err = s.Ruleset.Prepare(change)
	return s, err
}

func (*interrupted) Commit(context.Context) error {
	runtime.Goexit()
	return nil
}

func openManager(n *testbed.Node) *hostport.Manager {
	log, conn := logging.New(io.Discard), &netfilter.Conn{}
	dir := state.Open(mountns.Here(), testbed.DataDir, state.ReadWrite, log)
	n.Cleanup(dir.Close)
	return &hostport.Manager{Backends: []hostport.Backend{nftables.Backend{Conn: conn}}, State: dir, Conn: conn, Log: log}
}

// killAtCommit runs a call as far as its first commit, and returns that transaction.
func killAtCommit(n *testbed.Node, call func(*hostport.Manager) error) hostport.Transaction {
	m, ended := openManager(n), make(chan struct{})
	store := &interrupted{Backend: m.Backends[0]}
	m.Backends[0] = store
	go func() {
		defer close(ended)
		n.Errorf("the call came to its end: %v", call(m))
	}()
	<-ended
	return store.Transaction
}

func udpAttachment(pod *testbed.Pod) hostport.Attachment {
	return hostport.Attachment{
		ID:        hostport.ID{Network: testbed.Network, Container: pod.ID, Interface: "eth0"},
		Addresses: []netip.Prefix{netip.MustParsePrefix(pod.IPv4 + "/16")},
		Mappings:  hostport.Mappings{{Protocol: hostport.UDP, HostPort: 8080, ContainerPort: 80}},
	}
}

func TestDelRemovesWhatAKilledAddCommitsLate(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		a := udpAttachment(n.Pod("web"))
		late := killAtCommit(n, func(m *hostport.Manager) error {
			return m.Add(n.Context(), hostport.Nftables, a, hostport.NetnsIdentity{})
		})

		// The bubble's clock moves only while the DEL sleeps, or once it has returned.
		synctest.Test(n.T, func(t *testing.T) {
			time.AfterFunc(10*time.Millisecond, func() { testbed.Equal(n, "the late commit", late.Commit(t.Context()), nil) })
			testbed.Equal(n, "the DEL", openManager(n).Del(t.Context(), a), nil)
			time.Sleep(time.Second)
		})

		n.Client.Expect(testbed.UDP(8080), testbed.Nobody)
	})
}

func TestDelEndsTheFlowsOfRulesThatAKilledDelRemoved(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		web, flow := n.Pod("web"), testbed.UDP(8080).From(4000)
		n.Add(n.Ghost("other"), testbed.Map(9090, 80)) // its rules keep conntrack on
		n.Add(web, testbed.Map(8080, 80).UDP())
		n.Client.Expect(flow, "web:80")
		removal := killAtCommit(n, func(m *hostport.Manager) error { return m.Del(n.Context(), udpAttachment(web)) })
		n.Must(removal.Commit(n.Context()))
		n.Client.Expect(flow, "web:80")

		n.Del(web, testbed.Config(`"prevResult": null`))

		n.Client.Expect(flow, testbed.Nobody)
	})
}

func TestRepairKeepsAPodAheadOfAnOlderOneWhoseCallIsRunning(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		older := n.Pod("older")
		n.Add(older, testbed.Map(8080, 80))
		n.Add(n.Pod("newer"), testbed.Map(8080, 80), testbed.Map(8081, 80))
		n.Sh("(echo flush ruleset; nft list ruleset) >/run/saved")
		n.Add(n.Pod("newest"), testbed.Map(8081, 80))
		n.Sh("nft -f /run/saved")
		unlock, err := openManager(n).State.Lock(n.Context(), udpAttachment(older).ID.Lock())
		n.Must(err)
		defer unlock()

		n.Command("repair").OK()

		n.Client.Expect(testbed.TCP(8080), "newer:80")
		n.Client.Expect(testbed.TCP(8081), "newest:80")
	})
}

func TestAddThatFailsWhileItsContainerIsBusyLeavesItsRulesToALaterCall(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		dead, pod := n.Pod("dead"), n.Pod("web")
		n.Add(dead, testbed.Map(8080, 80))
		dead.Kill()
		// The ADD fails to remove the dead pod's rules, after it has written its own and let go of its lock.
		n.Sh("mkfifo /run/reached")
		for _, name := range []string{"iptables-restore", "iptables-legacy-restore"} {
			n.WriteFile("/usr/sbin/"+name, `#!/bin/sh
				[ "$1" != --version ] || exec `+testbed.ToolDir+`/iptables-legacy-restore --version
				[ ! -p /run/reached ] || { kill -STOP $PPID; echo >/run/reached; }
				exit 1`, 0o755)
		}
		add := n.Start(testbed.Add, pod, testbed.Map(8080, 80), testbed.Config(`"iptablesMode": "nft", "timeout": "5s"`))
		n.Sh("timeout 30 cat /run/reached; rm /run/reached")
		unlock, err := openManager(n).State.Lock(n.Context(), udpAttachment(pod).ID.Lock())
		n.Must(err)
		n.Must(syscall.Kill(add.PID(), syscall.SIGCONT))
		add.Wait().Refused(11, "stale-state")
		unlock()
		n.Install(testbed.LegacyDefault)

		n.Command("repair").OK()

		n.Client.Expect(testbed.TCP(8080), testbed.Nobody)
	})
}
