package sim

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/containernetworking/cni/libcni"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// CacheDir is where containerd's and podman's libcni keeps a file for each attachment.
const CacheDir = "/var/lib/cni/results"

// cacheEntry is libcni's format. The library writes it only around a run of a whole conflist.
type cacheEntry struct {
	Kind           string                    `json:"kind"`
	ContainerID    string                    `json:"containerId"`
	Config         []byte                    `json:"config"`
	IfName         string                    `json:"ifName"`
	NetworkName    string                    `json:"networkName"`
	Netns          string                    `json:"netns"`
	CapabilityArgs map[string][]testbed.Port `json:"capabilityArgs,omitempty"`
	Result         json.RawMessage           `json:"result"`
}

func (h *Host) cacheFile(a Attachment) string {
	return fmt.Sprintf("%s/%s-%s-%s", h.CacheDir, a.Network.Name, a.ContainerID(), a.Link.Name)
}

func (h *Host) cache(r Request) {
	if h.CacheDir == "" {
		return
	}
	entry := cacheEntry{
		Kind: libcni.CNICacheV1, ContainerID: r.ContainerID(), IfName: r.Link.Name, NetworkName: r.Network.Name,
		Config: []byte(h.conflist(r)), Netns: h.plugged[r.key()].netns, Result: []byte(h.plugged[r.key()].result),
	}
	if r.Ports != nil {
		entry.CapabilityArgs = map[string][]testbed.Port{"portMappings": r.Ports}
	}
	text, err := json.Marshal(entry)
	h.node.Must(err)
	h.node.Must(os.MkdirAll(h.CacheDir, 0o700))
	h.node.Must(os.WriteFile(h.cacheFile(r.Attachment), text, 0o600))
}

func (h *Host) conflist(r Request) string {
	entry := `"type": "portmap-shim"`
	if r.Stock {
		entry = `"type": "portmap"`
	}
	for _, key := range h.inStore(r.Network).Keys {
		entry += ", " + key
	}
	return fmt.Sprintf(`{"cniVersion": %q, "name": %q, "plugins": [
		{"type": "bridge", "bridge": %q},
		{%s, "capabilities": {"portMappings": true}}
	]}`, r.Network.Version, r.Network.Name, r.Link.Bridge.Name(), entry)
}

// Uncache removes the attachment's file from libcni's cache, if it has one. A DEL that succeeds does so too.
func (h *Host) Uncache(a Attachment) {
	if h.CacheDir == "" {
		return
	}
	if err := os.Remove(h.cacheFile(a)); !errors.Is(err, fs.ErrNotExist) {
		h.node.Must(err)
	}
}
