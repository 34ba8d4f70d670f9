package trace

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
)

// tablePrefix is followed by the time at which the trace expires, in nanoseconds.
const tablePrefix = "portmap_shim_trace_"

// The trace's chains that are not checkpoints.
const (
	knownFlowChain = "known_flow"
	replyChain     = "reply"
	afterConntrack = -199
)

// writeTable ties the table to its socket, so that the kernel removes it however
// this process ends. Before Linux 5.12 a table can have no owner.
func (t *Tracer) writeTable(lifetime time.Duration) error {
	const owner = 2 // NFT_TABLE_F_OWNER
	t.table = fmt.Sprint(tablePrefix, time.Now().Add(lifetime).UnixNano())
	rules := nftables.NewTrace(netfilter.NFT{Conn: &t.conn, Family: netfilter.Inet, Name: t.table}, t.TraceSelector)
	rules.AddTable(owner, lifetime)
	if rules.Commit() != nil {
		rules.AddTable(0, lifetime)
	}
	add := func(c Checkpoint, priority int32) (name string) {
		name = strings.TrimSuffix(fmt.Sprintf("%s_%s_%s", c.Hook, c.Stage, c.Table), "_")
		t.checkpoints[name] = c
		rules.AddChain(name, uint32(c.Hook), priority)
		return name
	}
	for hook, tables := range tablePriorities {
		first := add(Checkpoint{hook, First, ""}, math.MinInt32+1) // br_netfilter needs to be first
		if hook == Prerouting || hook == Output {
			rules.StartTraces(first)
		}
		for table, priority := range tables {
			add(Checkpoint{hook, Before, table}, priority-1)
			add(Checkpoint{hook, After, table}, priority+1)
		}
		add(Checkpoint{hook, Last, ""}, math.MaxInt32-1) // conntrack confirms last
	}
	rules.AddChain(replyChain, uint32(Prerouting), afterConntrack)
	rules.TraceMasqueradedReplies(replyChain)
	rules.AddChain(knownFlowChain, uint32(Prerouting), afterConntrack+1)
	rules.ReportKnownFlows(knownFlowChain)
	if err := rules.Commit(); err != nil {
		return err
	}
	for _, link := range t.Ingress {
		name := "ingress_" + link
		t.checkpoints[name] = Checkpoint{Hook: Ingress, Stage: First}
		rules.AddChain(name, uint32(Ingress), math.MinInt32, netfilter.Text(unix.NFTA_HOOK_DEV, link))
		rules.StartTraces(name)
		_ = rules.Commit() // before Linux 5.10 the trace can start only at prerouting
	}
	return nil
}

// Leftovers names the tables of traces that have expired. Only a trace that was
// killed on a kernel older than 5.12 leaves one, and by then it matches nothing.
func Leftovers(conn *netfilter.Conn) (names []string, err error) {
	err = conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETTABLE, netfilter.Inet), func(item netfilter.Attributes, _ bool) bool {
		name := item.TextOf(unix.NFTA_TABLE_NAME)
		digits, ours := strings.CutPrefix(name, tablePrefix)
		expiry, err := strconv.ParseInt(digits, 10, 64)
		if ours && err == nil && expiry < time.Now().UnixNano() && item.NumberOf(unix.NFTA_TABLE_FLAGS) == 0 {
			names = append(names, name)
		}
		return true
	})
	return names, err
}

// RemoveLeftover removes a table that Leftovers named.
func RemoveLeftover(conn *netfilter.Conn, name string) error {
	return conn.Commit([]netfilter.Message{
		netfilter.Nftables(unix.NFT_MSG_DELTABLE, netfilter.Inet, netfilter.Text(unix.NFTA_TABLE_NAME, name)),
	})
}
