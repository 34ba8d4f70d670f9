package doctor

import (
	"context"
	"fmt"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkChained looks for the rules of bridge, ptp and firewall. A reload takes every pod's, so each kind is one finding.
func (e *examiner) checkChained(ctx context.Context, inv *inventory.Inventory) {
	missing, _ := inv.MissingChained(ctx) // a store that cannot be read has its own finding
	var kinds []string
	pods := map[string][]string{}
	for _, rules := range missing {
		kind := rules.String()
		if pods[kind] == nil {
			kinds = append(kinds, kind)
		}
		pods[kind] = append(pods[kind], rules.Owner.String())
	}
	for _, kind := range kinds {
		e.find(MissingRules, Error, fmt.Sprintf("%s are missing for these running pods: %s", kind, inventory.Some(pods[kind])), runRepair)
	}
}
