package agent

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	pollInterval = 250 * time.Millisecond
	// A change that leaves the shared chains alone is nearly always somebody else's
	// business. The first few get a pass at once, and then one does every passInterval.
	passBurst    = 5
	passInterval = 5 * time.Second
	// pendingPollInterval is the time between looks for what no poll of the ruleset shows.
	pendingPollInterval = 8 * time.Second
	// podDelay is the time from a pod's coming or going to the pass that looks at it.
	podDelay = 500 * time.Millisecond
	// tidyInterval is the time between clean-ups that no pass has asked for. They drop the wrapper's old files.
	tidyInterval = 10 * time.Minute
)

// rulesLoop polls the ruleset, and restores the running pods' rules in a pass when it has changed.
// Removals and pending teardowns can hang, so they are left to a clean-up between the passes.
type rulesLoop struct {
	*agent
	watcher    netfilter.Watcher
	operations operationsReader
	// watchNetwork sets these, and poll takes them.
	addressChanged, linkChanged atomic.Bool

	// change is the greatest that no pass has looked at yet. A lesser one gets a pass if limiter allows it.
	change  netfilter.Change
	limiter *rate.Limiter
	backOff backOff
	// podsChanged is when a pod last came or went.
	podsChanged time.Time

	nextPass, nextCleanUp, nextPendingPoll time.Time
	// earliestCleanUp keeps a pause after one that failed.
	earliestCleanUp time.Time
	// cleanUpGaveWay is true if the last one was stopped for a pass.
	cleanUpGaveWay bool

	// These are what the last pass found.
	troubles     troubles
	suspectSince map[hostport.ID]time.Time
	legacyDigest uint32

	passLog, cleanUpLog, operationsLog logDeduper
}

func newRulesLoop(a *agent) *rulesLoop {
	l := &rulesLoop{
		agent:      a,
		watcher:    netfilter.Watcher{Chains: sharedChains()},
		operations: operationsReader{host: config.Settings{HostRoot: a.node.HostRoot}.Host()},
		limiter:    rate.NewLimiter(rate.Every(passInterval), passBurst),
	}
	if l.remove == nil {
		l.nextCleanUp = time.Now().Add(tidyInterval)
	}
	l.countOperations()
	return l
}

func (l *rulesLoop) run(ctx context.Context) {
	polls := time.Tick(pollInterval)
	for ; ctx.Err() == nil; <-polls {
		l.step(ctx)
	}
}

// step does the most urgent thing that is due, if any is.
func (l *rulesLoop) step(ctx context.Context) {
	ctx, done := l.limitWork(ctx)
	defer done()
	l.poll()
	switch now := time.Now(); {
	case l.sawReload() || now.After(l.nextPass) || l.admitsLesserChange():
		l.pass(ctx)
	case now.After(l.nextCleanUp):
		l.cleanUp(ctx)
	case now.After(l.nextPendingPoll):
		l.pollPending(ctx)
	}
}

// poll notes what has changed since the last one. It costs next to nothing.
func (l *rulesLoop) poll() {
	l.countOperations()
	l.change = max(l.change, l.watcher.Poll())
	if l.addressChanged.Swap(false) {
		l.change = max(l.change, netfilter.RulesetChanged)
	}
	if l.linkChanged.Swap(false) {
		l.podsChanged = time.Now()
		l.passWithin(podDelay)
	}
}

func (l *rulesLoop) countOperations() {
	err := l.operations.read(func(operation logging.Operation) {
		l.metrics.countOperation(operation)
		if plugin.Verb(operation.Verb) == plugin.Del && operation.Cause != "" {
			l.change = max(l.change, netfilter.RulesetChanged) // it left a pending teardown, and perhaps touched no rule
		}
	})
	if err != nil && l.operationsLog.isNew(err.Error()) {
		l.log.WithError(err).Warn("the plugins' calls cannot be counted")
	}
	l.operationsLog.nextRound()
}

// sawReload is false while the agent backs off.
func (l *rulesLoop) sawReload() bool {
	return l.change == netfilter.WatchedChainChanged && time.Now().After(l.backOff.until())
}

// admitsLesserChange uses up one of the limiter's passes if it returns true.
func (l *rulesLoop) admitsLesserChange() bool {
	return l.change != netfilter.Unchanged && l.limiter.Allow()
}

func (l *rulesLoop) passWithin(wait time.Duration) {
	if at := time.Now().Add(wait); at.Before(l.nextPass) {
		l.nextPass = at
	}
}

// sharedChains are those that the rules of every pod hang from, so that no reload
// spares them. kube-proxy's everyday commits change none of them.
func sharedChains() []netfilter.ChainName {
	names := []netfilter.ChainName{
		{Family: netfilter.Inet, Table: "cni_plugins_masquerade", Chain: "masq_checks"},
		{Family: netfilter.Inet, Table: "firewalld", Chain: "filter_INPUT_ZONES"},
		{Family: netfilter.Inet, Table: "firewalld", Chain: "filter_INPUT_POLICIES"},
	}
	for _, family := range xtables.Families() {
		for table, chains := range map[string][]string{
			"nat": {
				"PREROUTING", "OUTPUT", "POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ",
			},
			"filter":             {"FORWARD", "CNI-FORWARD", "INPUT_ZONES"},
			"cni_hostport":       {"hostports_all", "hostports", "hostip_hostports", "masquerading"},
			"portmap_shim_fence": {"postrouting"},
		} {
			for _, chain := range chains {
				names = append(names, netfilter.ChainName{Family: family, Table: table, Chain: chain})
			}
		}
	}
	return names
}
