// Command iptables-shim gives other programs a usable iptables. As a CNI plugin
// it wraps a delegate, or the plugin whose name it has. Through a link named iptables,
// ip6tables, or one of their -save and -restore names, it is that command.
//
// A call is too short to gain from a CPU limit, and finding one reads the node's whole mount table.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const usage = `iptables-shim gives other programs an iptables that works on this node.

As a CNI plugin, it wraps the one whose name "portmap-shim install" gave it, or a delegate:
  {"type": "iptables-shim", "delegate": {"type": "firewall"}}

As a command, it stands in for iptables, ip6tables and their -save and -restore:
  ln -s /opt/cni/bin/iptables-shim /opt/iptables-shim/iptables
  iptables-shim iptables -t nat -S
`

func main() {
	// The name comes first: a delegate's commands inherit its CNI_COMMAND.
	args := os.Args[1:]
	becomeCommandIfNamed(filepath.Base(os.Args[0]), args)
	if len(args) > 0 {
		becomeCommandIfNamed(args[0], args[1:])
	}
	if path := inPlaceOf(); path != "" {
		becomeOriginalUnlessNeeded(path)
	}
	if !plugin.Requested() {
		os.Exit(describe(args))
	}
	go state.Preload[delegate.Record]()
	p := plugin.Start()
	p.Exit(skel.PluginMainFuncsWithError(skel.CNIFuncs{
		Add:    p.Serve(add),
		Del:    p.ServeDel(del),
		Check:  p.Serve(pass),
		GC:     p.Serve(pass),
		Status: p.Serve(pass),
	}, version.All, ""))
}

// describe prints the version or the usage, and returns the exit status.
func describe(args []string) int {
	switch strings.Join(args, " ") {
	case "version", "--version":
		fmt.Println("iptables-shim", plugin.CurrentRelease())
	case "help", "--help", "-h":
		fmt.Print(usage)
	default:
		fmt.Fprint(os.Stderr, usage)
		return badUsage
	}
	return 0
}
