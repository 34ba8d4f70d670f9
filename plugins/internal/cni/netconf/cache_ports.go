package netconf

import (
	"encoding/json"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Mappings returns the ports that the runtime had for the pod, whether or not it
// gave them to a plugin. It returns none if they are not valid.
func (a CachedAttachment) Mappings() hostport.Mappings {
	text, _ := json.Marshal(map[string]map[string]any{"runtimeConfig": a.capabilityArgs}) // it was read from JSON
	request, err := config.Parse(text)
	if err != nil {
		return nil
	}
	mappings, _ := request.Mappings()
	return mappings
}
