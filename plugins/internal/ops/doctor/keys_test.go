package doctor

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
)

func TestNearestKey(t *testing.T) {
	for key, want := range map[string]string{
		"snat": "", "SNAT": "", "comment": "", "mtu": "", "": "",
		"snta": "snat", "logfiles": "logFile", "data_dir": "dataDir", "conditionsV5": "conditionsV4",
		"externalMarkChain": "externalSetMarkChain", "teardown-timeout": "teardownTimeout", "iptableMode": "iptablesMode",
	} {
		if got := nearest(key, config.Keys()); got != want {
			t.Errorf("%q: got %q, want %q", key, got, want)
		}
	}
}
