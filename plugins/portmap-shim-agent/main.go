// Command portmap-shim-agent is the optional daemon. It keeps the node's host ports
// in repair and the plugin installed, and serves metrics about both.
package main

import (
	"os"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/agent"
)

func main() { os.Exit(agent.Main(os.Args[1:])) }
