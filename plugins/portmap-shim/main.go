// Command portmap-shim is a chained CNI plugin that forwards host ports to a
// pod. Without CNI_COMMAND it is the operator's tool for them.
package main

import (
	"os"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cli"
	"github.com/portmap-shim/portmap-shim/plugins/internal/plugin"
)

func main() {
	if !plugin.Requested() {
		os.Exit(cli.Main(os.Args[1:]))
	}
	os.Exit(plugin.Main(plugin.Handlers{
		plugin.Add: add, plugin.Del: del, plugin.Check: check, plugin.GC: gc, plugin.Status: status,
	}))
}
