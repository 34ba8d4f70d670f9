// Command portmap-shim is a chained CNI plugin that forwards host ports to a
// pod. Without CNI_COMMAND it is the operator's tool for them.
//
// A call is too short to gain from a CPU limit, and finding one reads the node's whole mount table.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/cli"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// banner is what skel prints with no CNI_COMMAND. Nomad takes its last word for
// the plugin's version, so that is the release of stock that we stand in for.
const banner = "CNI portmap plugin v1.10.0"

func main() {
	wantsBanner := len(os.Args) == 1 && filepath.Base(os.Args[0]) == "portmap"
	if !plugin.Requested() && !wantsBanner {
		os.Exit(cli.Main(os.Args[1:]))
	}
	go state.Preload[state.Record]()
	p := plugin.Start()
	p.Exit(skel.PluginMainFuncsWithError(skel.CNIFuncs{
		Add:    p.Serve(add),
		Del:    p.ServeDel(del),
		Check:  p.Serve(check),
		GC:     p.Serve(gc),
		Status: p.Serve(status),
	}, version.All, banner))
}
