package reconcile_test

import (
	"context"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// interrupted is a store whose caller dies at its first commit, which it leaves undone.
type interrupted struct {
	hostport.Backend
	hostport.Ruleset
	hostport.Transaction
}

func (s *interrupted) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	rules, err := s.Backend.Read(ctx, family, query)
	if family != xtables.IPv4 {
		return rules, err
	}
	s.Ruleset = rules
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

// killAtCommit runs a call as far as its first commit, and returns that transaction.
func killAtCommit(n *testbed.Node, call func(*reconcile.Reconciler) error) hostport.Transaction {
	m, ended := open(n).Ports, make(chan struct{})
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
		late := killAtCommit(n, func(m *reconcile.Reconciler) error {
			_, err := m.Add(n.Context(), hostport.Nftables, a, pod.Sandbox{})
			return err
		})

		// The bubble's clock moves only while the DEL sleeps, or once it has returned.
		synctest.Test(n.T, func(t *testing.T) {
			time.AfterFunc(10*time.Millisecond, func() { testbed.Equal(n, "the late commit", late.Commit(t.Context()), nil) })
			testbed.Equal(n, "the DEL", open(n).Ports.Del(t.Context(), a), nil)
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
		removal := killAtCommit(n, func(m *reconcile.Reconciler) error { return m.Del(n.Context(), udpAttachment(web)) })
		n.Must(removal.Commit(n.Context()))
		n.Client.Expect(flow, "web:80")

		n.Del(web, testbed.Config(`"prevResult": null`))

		n.Client.Expect(flow, testbed.Nobody)
	})
}

// readBack is a store that runs a step after each read that finds rules.
type readBack struct {
	hostport.Backend
	step func()
}

func (s readBack) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	rules, err := s.Backend.Read(ctx, family, query)
	if err == nil && len(rules.Installed()) > 0 {
		s.step()
	}
	return rules, err
}

func TestAddLiftsAFenceThatWasRaisedForTheDelThatItCancels(t *testing.T) {
	testbed.On(t, testbed.Nftables, func(n *testbed.Node) {
		n.Add(n.Ghost("first"), testbed.Map(9090, 80)) // or the ADD would hold the node lock
		web, m := n.Pod("web"), open(n).Ports
		a := udpAttachment(web)
		teardowns := m.State.Teardowns()
		_ = teardowns.Conclude(teardowns.Enqueue(a.ID, state.Teardown{Request: a}), context.DeadlineExceeded)
		addRival := func() { n.Add(n.Ghost("rival"), testbed.Map(8080, 80).UDP().On(testbed.NodeSecondV4)) }
		m.Backends[0] = readBack{m.Backends[0], sync.OnceFunc(addRival)}

		_, err := m.Add(n.Context(), hostport.Nftables, a, pod.Sandbox{Netns: web.Netns})
		n.Must(err)
		n.Client.Expect(testbed.UDP(8080), "web:80")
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
		unlock, err := open(n).Ports.State.Lock(n.Context(), state.LockOf(udpAttachment(older).ID))
		n.Must(err)
		defer unlock()

		n.Command("repair").OK()

		n.Client.Expect(testbed.TCP(8080), "newer:80")
		n.Client.Expect(testbed.TCP(8081), "newest:80")
	})
}
