package agent

import (
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// pollPending finds the teardown of a DEL that was killed or was an earlier release's, and a legacy
// ruleset that was replaced by one of the same size. It costs far less than a pass.
func (l *rulesLoop) pollPending(ctx context.Context) {
	l.nextPendingPoll = time.Now().Add(pendingPollInterval)
	source := l.node.OpenReadOnly(io.Discard)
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
