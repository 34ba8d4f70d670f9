// Command iptables-shim gives other programs a usable iptables. As a CNI plugin
// it wraps a delegate. Through a link named iptables, ip6tables, or one of their
// -save and -restore names, it is that command.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/plugin"
)

const usage = `iptables-shim gives other programs an iptables that works on this node.

As a CNI plugin, it wraps another:
  {"type": "iptables-shim", "delegate": {"type": "firewall"}}

As a command, it stands in for iptables, ip6tables and their -save and -restore:
  ln -s /opt/cni/bin/iptables-shim /opt/iptables-shim/iptables
  iptables-shim iptables -t nat -S
`

func main() { os.Exit(run(os.Args[0], os.Args[1:])) }

func run(name string, args []string) int {
	// The name comes first: a delegate's commands inherit its CNI_COMMAND.
	if c, ok := commandNamed(filepath.Base(name)); ok {
		return c.run(args)
	}
	if len(args) > 0 {
		if c, ok := commandNamed(args[0]); ok {
			return c.run(args[1:])
		}
	}
	switch asks := func(words ...string) bool { return len(args) == 1 && slices.Contains(words, args[0]) }; {
	case plugin.Requested():
		return plugin.Main(plugin.Handlers{
			plugin.Add: add, plugin.Del: del, plugin.Check: pass, plugin.GC: gc, plugin.Status: pass,
		})
	case asks("version", "--version"):
		fmt.Println("iptables-shim", plugin.CurrentRelease())
	case asks("help", "--help", "-h"):
		fmt.Print(usage)
	default:
		fmt.Fprint(os.Stderr, usage)
		return 2
	}
	return 0
}
