package node

import (
	"errors"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// Choice is where an ADD writes, and why.
type Choice struct {
	Store  hostport.Store `json:"store,omitempty"`
	Reason string         `json:"reason"`
	// Forced is why iptables is passed over, when nftables only stands in for it.
	Forced error `json:"-"`
}

// maxInIptables is the most mappings that a pod may have in one family of iptables, where each is a rule and nft
// mode lists a chain in quadratic time. A busy node removes this many in a tenth of the default teardownTimeout.
const maxInIptables = 16384

// Choose picks the store, or says why there is none.
func Choose(f Facts) (Choice, error) {
	switch {
	case f.Demand == hostport.EngineNftables:
		return Choice{Store: hostport.Nftables, Reason: "the network's configuration demands it"}, f.Nftables
	case f.Mappings > maxInIptables:
		return chooseForLargePod(f)
	case f.Iptables == nil:
		reason := fmt.Sprintf("%s works in the node's mode", f.Binary)
		return Choice{Store: iptables.StoreOf(f.Mode.Mode), Reason: reason}, nil
	case f.Demand == hostport.EngineIptables, !rulesOutIptables(f.Iptables), cause.Is(f.Nftables, cause.PermissionDenied):
		return Choice{}, f.Iptables
	case f.Nftables == nil:
		reason := fmt.Sprintf("iptables is unusable (%s)", cause.Of(f.Iptables).Kind)
		return Choice{Store: hostport.Nftables, Reason: reason, Forced: f.Iptables}, nil
	case f.Nftables.Error() == f.Iptables.Error():
		return Choice{}, f.Iptables
	}
	return Choice{}, errors.Join(f.Iptables, f.Nftables)
}

func chooseForLargePod(f Facts) (Choice, error) {
	reason := fmt.Sprintf("the pod has %d mappings in one family, and iptables takes %d", f.Mappings, maxInIptables)
	refusal := cause.New(cause.InvalidConfig, "portMappings: "+reason)
	switch {
	case f.Demand == hostport.EngineIptables:
		return Choice{}, refusal.WithRemedy("map fewer ports, or remove the network's keys that demand iptables")
	case f.Nftables != nil:
		return Choice{}, errors.Join(refusal.WithRemedy("map fewer ports, or make nftables usable"), f.Nftables)
	}
	return Choice{Store: hostport.Nftables, Reason: reason}, nil
}

// rulesOutIptables reports whether a failure is the node's and will last. A busy
// lock passes, and a bad request is as bad in any store.
func rulesOutIptables(failure error) bool {
	return !cause.Is(failure, cause.LockTimeout, cause.ResourceExhausted, cause.InvalidConfig, cause.Unknown)
}

// Log warns if nftables stands in for iptables.
func (c Choice) Log(log *logrus.Entry, f Facts) {
	if c.Forced != nil {
		logging.Failure(log, c.Forced).Warn("iptables is unusable, so the rules go to nftables")
	} else {
		log.WithFields(logrus.Fields{"store": c.Store, "reason": c.Reason, "modeReason": f.Mode.Reason}).Debug("chose a back end")
	}
}
