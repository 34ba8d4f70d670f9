package node

import (
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// lastUsedLink, in state.RunDir, leads to the folder of the iptables that was last used.
const lastUsedLink = "iptables"

// shareIptables lets commands and the agent find an iptables that is on the runtime's PATH alone, as k0s's is.
func (n *Node) shareIptables() {
	n.Finder.LastResort, _ = os.Readlink(filepath.Join(n.Host.Dir(), state.RunDir, lastUsedLink)) // there may be none yet
	n.Finder.Chose = func(binary xtables.Binary) {
		folder, scratch := filepath.Dir(binary.Path), n.Finder.Cache
		if scratch != nil && binary.Namespace == n.Host && folder != n.Finder.LastResort {
			// If a step fails, the next call tries again.
			_ = scratch.Remove(lastUsedLink)
			_ = scratch.Symlink(folder, lastUsedLink)
			n.Finder.LastResort = folder
		}
	}
}
