package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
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

// runError is a failure of an agent whose command line was good.
type runError struct{ error }

// Main runs the agent until SIGTERM or SIGINT, and returns the exit status.
func Main(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	signal.Ignore(syscall.SIGPIPE)                    // a log that nobody reads must not end the agent
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 2)) // each further core would only cost memory
	command := Command()
	command.SetArgs(args)
	err := command.ExecuteContext(ctx)
	if failure, ran := errors.AsType[runError](err); ran {
		fmt.Fprintf(os.Stderr, "portmap-shim-agent: %s\n", logging.Message(failure.error))
		return 1
	} else if err != nil {
		fmt.Fprintf(os.Stderr, "portmap-shim-agent: %s\nRun 'portmap-shim-agent --help' for usage.\n", err)
		return 2
	}
	return 0
}

// Command returns the agent's command line.
func Command() *cobra.Command {
	var o options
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
		RunE: func(command *cobra.Command, _ []string) error {
			if err := o.validate(); err != nil {
				return err
			}
			if err := o.execute(command.Context()); err != nil {
				return runError{err}
			}
			return nil
		},
	}
	flags := command.Flags()
	// cobra's own --version would need a template, and text/template makes the linker keep every method of client-go.
	flags.BoolVarP(&o.version, "version", "v", false, "print the release and the commit")
	flags.BoolVar(&o.install, "install", false, "install the plugins, and again whenever another program replaces one")
	flags.BoolVar(&o.uninstall, "uninstall", false, "go back to stock portmap; this overrides --install and its flags")
	flags.StringVar(&o.listen, "listen", "127.0.0.1:9651", "serve metrics and probes at this `address`; empty for none")
	flags.DurationVar(&o.every, "every", time.Minute, "look at the node at this `interval` even if nothing changes")
	flags.StringSliceVar(&o.remove, "remove", nil, "at the start, also remove the rules of this `CONTAINER-ID`")
	flags.BoolVar(&o.dryRun, "dry-run", false, "log what would be done, and change no rule or file")
	flags.StringVar(&o.nodeName, "node-name", "", "record Kubernetes events, as the agent of the node with this `name`")
	flags.StringVar(&o.daemonSetName, "daemonset", "", "uninstall when the DaemonSet `NAMESPACE/NAME` is deleted")
	flags.BoolVar(&o.keepOnDelete, "keep-on-delete", false, "leave the plugins installed when the DaemonSet is deleted")
	flags.StringVar(&o.testHostPort, "test-host-port", "", "only check that this `address` leads to --listen, and exit")
	flags.BoolVar(&o.json, "json", false, "log in JSON")
	flags.StringVar(&o.node.ConfDir, "conf-dir", "", "`folder` of the runtime's conflists (default: detected)")
	flags.StringVar(&o.binDir, "bin-dir", "", "`folder` of the runtime's plugins (default: found on the node)")
	flags.StringVar(&o.node.DataDir, "data-dir", "", "`folder` of the records (default: what the conflists say)")
	flags.StringVar(&o.node.HostRoot, "host-root", "", "`folder` of the host's /, where all paths then are")
	o.installing.BindFlags(flags)
	return command
}

func (o *options) execute(ctx context.Context) error {
	switch {
	case o.version:
		fmt.Println("portmap-shim-agent", plugin.CurrentRelease())
		return nil
	case o.testHostPort != "":
		return connectToSelf(o.listen, o.testHostPort)
	case os.Geteuid() != 0:
		return errors.New("it must run as root, to reach the kernel's rules; try sudo")
	}
	return run(ctx, *o)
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
