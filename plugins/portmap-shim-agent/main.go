// Command portmap-shim-agent is the optional daemon. It keeps the node's host ports
// in repair and the plugin installed, and serves metrics about both.
package main

import (
	"fmt"
	"os"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/agent"
)

func main() {
	if err := agent.Command().Execute(); err != nil {
		fmt.Fprintf(os.Stderr, "portmap-shim-agent: %s\nRun 'portmap-shim-agent --help' for usage.\n", err)
		os.Exit(2)
	}
}
