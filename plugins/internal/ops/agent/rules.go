package agent

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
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
	// delGrace is how long a pod that stock portmap may have deleted is left without its rules.
	delGrace = 10 * time.Second
	// tidyInterval is the time between clean-ups that no pass has asked for. They drop the wrapper's old files.
	tidyInterval = 10 * time.Minute
)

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
			"nat":                {"PREROUTING", "OUTPUT", "POSTROUTING", "CNI-HOSTPORT-DNAT", "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"},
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

// rulesLoop polls the ruleset, and restores the running pods' rules in a pass when it
// has changed. Removals and pending teardowns can hang, so they are a background task between the passes.
type rulesLoop struct {
	*agent
	watcher    netfilter.Watcher
	operations operationsReader
	limiter    *rate.Limiter
	backOff    backOff

	// change is the greatest that no pass has looked at yet.
	change             netfilter.Change
	nextPass, nextPoll time.Time
	// addressChanged asks for a pass: under IPVS the nftables store lists the node's subnets.
	addressChanged atomic.Bool
	// linkChanged becomes podsChanged, the time at which a pod last came or went.
	linkChanged atomic.Bool
	podsChanged time.Time
	// suspectSince has the pods whose rules were damaged in the last pass.
	suspectSince map[hostport.ID]time.Time
	legacyDigest uint32
	// troubles are the last pass's. Findings are renewed when they change.
	troubles troubles

	cleanUps backgroundTask
	// nextCleanUp is the earliest time for one. A clean-up sets it and nextPass, so the loop reads neither while one runs.
	nextCleanUp time.Time

	passLog, cleanUpLog, operationsLog logDeduper
}

func newRulesLoop(a *agent) *rulesLoop {
	l := &rulesLoop{
		agent:       a,
		watcher:     netfilter.Watcher{Chains: sharedChains()},
		operations:  operationsReader{host: config.Settings{HostRoot: a.node.HostRoot}.Host()},
		limiter:     rate.NewLimiter(rate.Every(passInterval), passBurst),
		nextCleanUp: time.Now(),
	}
	l.cleanUps = backgroundTask{work: l.cleanUp, due: time.Now().Add(tidyInterval)}
	if l.remove != nil {
		l.cleanUps.schedule(time.Now())
	}
	l.countOperations()
	return l
}

func (l *rulesLoop) run(ctx context.Context) {
	defer l.cleanUps.stop()
	go l.watchAddresses(ctx)
	go l.watchLinks(ctx)
	polls := time.Tick(pollInterval)
	for ctx.Err() == nil {
		l.step(ctx)
		select {
		case <-ctx.Done():
		case <-polls:
		}
	}
}

func (l *rulesLoop) step(ctx context.Context) {
	defer l.repairs.busy()()
	l.countOperations()
	l.change = max(l.change, l.watcher.Poll())
	if l.addressChanged.Swap(false) {
		l.change = max(l.change, netfilter.RulesetChanged)
	}
	cleaning := l.cleanUps.isRunning()
	if !cleaning && l.linkChanged.Swap(false) {
		l.podsChanged = time.Now()
		l.passWithin(podDelay)
	}
	switch {
	case l.passIsDue(cleaning):
		l.cleanUps.stop()
		l.pass(ctx)
	case cleaning:
	case l.cleanUps.isDue():
		l.cleanUps.start(ctx)
	case time.Now().After(l.nextPoll):
		l.pollPending(ctx)
	}
}

// passIsDue lets a reload interrupt any clean-up. A lesser change interrupts only every second one, so that they end.
func (l *rulesLoop) passIsDue(cleaning bool) bool {
	changed := l.change != netfilter.Unchanged
	switch {
	case l.change == netfilter.WatchedChainChanged && time.Now().After(l.backOff.until()):
		return true
	case cleaning:
		return changed && !l.cleanUps.cutShort && l.limiter.Allow()
	}
	return time.Now().After(l.nextPass) || changed && l.limiter.Allow()
}

func (l *rulesLoop) countOperations() {
	operations, err := l.operations.read()
	for _, operation := range operations {
		l.metrics.countOperation(operation)
		if plugin.Verb(operation.Verb) == plugin.Del && operation.Cause != "" {
			l.change = max(l.change, netfilter.RulesetChanged) // it left a pending teardown, and perhaps touched no rule
		}
	}
	if err != nil && l.operationsLog.isNew(err.Error()) {
		l.log.WithError(err).Warn("the plugins' calls cannot be counted")
	}
	l.operationsLog.nextRound()
}

// pollPending finds the teardown of a DEL that was killed or was an earlier release's, and a legacy
// ruleset that was replaced by one of the same size. It costs far less than a pass.
func (l *rulesLoop) pollPending(ctx context.Context) {
	l.nextPoll = time.Now().Add(pendingPollInterval)
	source := l.openReadOnly()
	defer source.Close()
	isPending := slices.ContainsFunc(source.Ports.State.Teardowns().Waiting(), (*state.PendingTeardown).Usable) ||
		slices.ContainsFunc(source.Wrapper().Teardowns().Waiting(), (*delegate.PendingTeardown).Usable)
	if isPending || l.legacyDigest != 0 && l.legacyDigest != readLegacyDigest(ctx, source) {
		l.passWithin(0)
	}
}

// legacyDigestOf is zero if there are no host ports in iptables-legacy.
func legacyDigestOf(inv *inventory.Inventory) (sum uint32) {
	for _, a := range inv.Attachments {
		for _, rules := range a.Installed {
			if rules.Store == hostport.Legacy {
				sum += digestOf(rules.Position, rules.InstalledRules)
			}
		}
	}
	return sum
}

func readLegacyDigest(ctx context.Context, source *inventory.Source) (sum uint32) {
	for _, family := range xtables.Families() {
		if rules, err := source.Node.Iptables(xtables.Legacy).Read(ctx, family, hostport.Query{All: true}); err == nil {
			for position, entry := range rules.Installed() {
				sum += digestOf(position, entry)
			}
		}
	}
	return sum
}

func digestOf(position int, entry hostport.InstalledRules) uint32 {
	return crc32.ChecksumIEEE(fmt.Append(nil, position, entry.Owner, hostport.Runs(entry.DNATRules)))
}

// watchLinks sees pods come and go, whichever plugin adds them. Rules that a dead pod has left must not reach the next.
func (l *rulesLoop) watchLinks(ctx context.Context) {
	updates := make(chan netlink.LinkUpdate)
	if netlink.LinkSubscribe(updates, ctx.Done()) != nil {
		return
	}
	for update := range updates {
		if update.Change != 0 { // a link that stays as it is still sends reports, for a while after it is made
			l.linkChanged.Store(true)
		}
	}
}

// watchAddresses leaves it to the routine pass if the subscription fails or overflows.
func (l *rulesLoop) watchAddresses(ctx context.Context) {
	updates := make(chan netlink.AddrUpdate)
	if netlink.AddrSubscribe(updates, ctx.Done()) != nil {
		return
	}
	for update := range updates {
		if update.LinkAddress.IP.IsGlobalUnicast() { // each pod's link brings a link-local one
			l.addressChanged.Store(true)
		}
	}
}
