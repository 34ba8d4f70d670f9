// Command portmap-shim is a chained CNI plugin that forwards host ports to a
// pod. Without CNI_COMMAND it is the operator's tool for them.
package main

import (
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cli"
	"github.com/portmap-shim/portmap-shim/plugins/internal/plugin"
)

func main() {
	if !plugin.Requested() {
		os.Exit(cli.Main(os.Args[1:]))
	}
	p := plugin.Start()
	p.Exit(skel.PluginMainFuncsWithError(skel.CNIFuncs{
		Add:    p.Serve(add),
		Del:    p.ServeDel(del),
		Check:  p.Serve(check),
		GC:     p.Serve(gc),
		Status: p.Serve(status),
	}, version.All, ""))
}
