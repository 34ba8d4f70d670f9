package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// checkKeys looks for slips that validation cannot see. The plugin ignores what it does not know.
func (e *exam) checkKeys(where string, plugin netconf.Plugin) {
	if doubt := inventory.UnseenHostRoot(plugin.Request); doubt != "" {
		e.find(BadValue, Warning, where+doubt, "correct it, or run doctor in the runtime's mount namespace")
	}
	known := append(config.Keys(), "type", "capabilities", "ipam", "dns")
	for _, key := range plugin.Keys {
		if meant := nearest(key, known); meant != "" {
			e.find(MistypedKey, Warning, fmt.Sprintf("%s%s ignores the key %q", where, plugin.Type, key), fmt.Sprintf("did you mean %q?", meant))
		}
	}
}

// nearest returns nothing if the key is known, or is like none that is.
func nearest(key string, known []string) (meant string) {
	least := len(key)
	for _, candidate := range known {
		if d := distance(strings.ToLower(key), strings.ToLower(candidate)); d == 0 {
			return ""
		} else if d < least && d <= 1+len(candidate)/6 {
			least, meant = d, candidate
		}
	}
	return meant
}

// distance counts the letters to add, drop, change or swap to make a into b.
func distance(a, b string) int {
	var twoBack, back []int
	row := make([]int, len(b)+1)
	for i := range len(a) + 1 {
		for j := range row {
			switch {
			case i == 0 || j == 0:
				row[j] = i + j
			case a[i-1] == b[j-1]:
				row[j] = back[j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				row[j] = 1 + min(back[j], row[j-1], twoBack[j-2])
			default:
				row[j] = 1 + min(back[j], row[j-1], back[j-1])
			}
		}
		twoBack, back = back, slices.Clone(row)
	}
	return row[len(b)]
}
