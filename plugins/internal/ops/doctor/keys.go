package doctor

import (
	"fmt"
	"strings"

	"github.com/hbollon/go-edlib"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkKeys looks for typing mistakes, which validation cannot see because the plugin ignores unknown keys.
func (e *examiner) checkKeys(where string, plugin netconf.Plugin) {
	if doubt := inventory.UnseenHostRoot(plugin.Request); doubt != "" {
		e.find(BadValue, Warning, where+doubt, "correct it, or run doctor in the runtime's mount namespace")
	}
	known := append(config.Keys(), "type", "capabilities", "ipam", "dns")
	for _, key := range plugin.Keys {
		if meant := nearest(key, known); meant != "" {
			e.find(MistypedKey, Warning, fmt.Sprintf("%s%s ignores the key %q", where, plugin.Type, key),
				fmt.Sprintf("did you mean %q?", meant))
		}
	}
}

// nearest returns nothing if the key is known, or is like none that is.
func nearest(key string, known []string) (meant string) {
	least := len(key)
	for _, candidate := range known {
		if d := edlib.OSADamerauLevenshteinDistance(strings.ToLower(key), strings.ToLower(candidate)); d == 0 {
			return ""
		} else if d < least && d <= 1+len(candidate)/6 {
			least, meant = d, candidate
		}
	}
	return meant
}
