package agent

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// options are the agent's flags.
type options struct {
	node               inventory.Options
	installing         install.Options
	install, uninstall bool
	dryRun, json       bool
	version            bool
	every              time.Duration
	remove             []string
	listen, binDir     string

	nodeName, daemonSetName string
	keepOnDelete            bool
	testHostPort            string
}

// Command returns the agent's command line. Executing it returns an error only for bad usage, and exits 1 on trouble.
func Command() *cobra.Command {
	var a agent
	command := &cobra.Command{
		Use:   "portmap-shim-agent",
		Short: "Keep this node's host ports in repair, and serve metrics",
		Long: `Repair the host ports whenever the ruleset changes, finish pending teardowns, and
serve /metrics, /healthz and /readyz. With --install, also keep portmap-shim
installed. The plugins work without the agent.

Exit status: 0 after SIGTERM or SIGINT, 1 on trouble, 2 for bad usage.`,
		Example: `  portmap-shim-agent --install
  portmap-shim-agent --install --wrap= --listen :9651`,
		Args:              cobra.NoArgs,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		SilenceErrors:     true,
		SilenceUsage:      true,
		PreRunE:           func(*cobra.Command, []string) error { return a.validate() },
		Run: func(*cobra.Command, []string) {
			if err := a.execute(); err != nil {
				fmt.Fprintln(os.Stderr, "portmap-shim-agent:", logging.Message(err))
				os.Exit(1)
			}
		},
	}
	flags := command.Flags()
	// cobra's own --version would need a template, and text/template makes the linker keep every method of client-go.
	flags.BoolVarP(&a.version, "version", "v", false, "print the release and the commit")
	flags.BoolVar(&a.install, "install", false, "install the plugins, and again whenever another program replaces one")
	flags.BoolVar(&a.uninstall, "uninstall", false, "go back to stock portmap; this overrides --install and its flags")
	flags.StringVar(&a.listen, "listen", "127.0.0.1:9651", "serve metrics and probes at this `address`; empty for none")
	flags.DurationVar(&a.every, "every", time.Minute, "look at the node at this `interval` even if nothing changes")
	flags.StringSliceVar(&a.remove, "remove", nil, "at the start, also remove the rules of this `CONTAINER-ID`")
	flags.BoolVar(&a.dryRun, "dry-run", false, "log what would be done, and change no rule or file")
	flags.StringVar(&a.nodeName, "node-name", "", "record Kubernetes events, as the agent of the node with this `name`")
	flags.StringVar(&a.daemonSetName, "daemonset", "", "uninstall when the DaemonSet `NAMESPACE/NAME` is deleted")
	flags.BoolVar(&a.keepOnDelete, "keep-on-delete", false, "leave the plugins installed when the DaemonSet is deleted")
	flags.StringVar(&a.testHostPort, "test-host-port", "", "only check that this `address` leads to --listen, and exit")
	flags.BoolVar(&a.json, "json", false, "log in JSON")
	flags.StringVar(&a.node.ConfDir, "conf-dir", "", "`folder` of the runtime's conflists (default: detected)")
	flags.StringVar(&a.binDir, "bin-dir", "", "`folder` of the runtime's plugins (default: found on the node)")
	flags.StringVar(&a.node.DataDir, "data-dir", "", "`folder` of the records (default: what the conflists say)")
	flags.StringVar(&a.node.HostRoot, "host-root", "", "`folder` of the host's /, where all paths then are")
	a.installing.BindFlags(flags)
	return command
}

func (a *agent) execute() error {
	switch {
	case a.version:
		fmt.Println("portmap-shim-agent", plugin.CurrentRelease())
		return nil
	case a.testHostPort != "":
		return connectToSelf(a.listen, a.testHostPort)
	case os.Geteuid() != 0:
		return errors.New("it must run as root, to reach the kernel's rules; try sudo")
	}
	return a.run()
}

func (o *options) validate() error {
	switch {
	case o.every <= 0:
		return errors.New("--every must be above zero, such as 30s")
	case slices.Contains(o.remove, ""):
		return errors.New("--remove needs a container's ID")
	case o.installing.HasFlags() && !o.install && !o.uninstall:
		return errors.New("--wrap, --as-portmap and --binaries-only need --install")
	case o.daemonSetName != "" && !strings.Contains(o.daemonSetName, "/"):
		return fmt.Errorf("--daemonset %q must be like kube-system/portmap-shim", o.daemonSetName)
	case o.listen != "" && !isHostAndPort(o.listen):
		return fmt.Errorf("--listen %q must be like 127.0.0.1:9651, [::1]:9651 or :9651", o.listen)
	}
	if o.binDir != "" {
		o.node.BinDirs = []string{o.binDir}
	}
	return errors.Join(o.node.ResolvePaths(), o.installing.Validate())
}

func isHostAndPort(address string) bool {
	_, port, malformed := net.SplitHostPort(address)
	_, unknown := net.LookupPort("tcp", port)
	return malformed == nil && unknown == nil && port != ""
}
