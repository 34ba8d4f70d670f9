package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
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
	every              time.Duration
	remove             []string
	listen, binDir     string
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
		fmt.Fprintf(os.Stderr, "portmap-shim-agent: %s\n", failure)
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
  portmap-shim-agent --install --as-portmap --listen :9651`,
		Version:           plugin.CurrentRelease().String(),
		Args:              cobra.NoArgs,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		SilenceErrors:     true,
		SilenceUsage:      true,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := o.validate(); err != nil {
				return err
			}
			if os.Geteuid() != 0 {
				return runError{errors.New("it must run as root, to reach the kernel's rules; try sudo")}
			}
			if err := run(command.Context(), o, o.logger()); err != nil {
				return runError{errors.New(logging.Message(err))}
			}
			return nil
		},
	}
	command.SetVersionTemplate("{{.Name}} {{.Version}}\n")
	flags := command.Flags()
	flags.BoolVar(&o.install, "install", false, "install the plugin, and again whenever a conflist or binary changes")
	flags.BoolVar(&o.uninstall, "uninstall", false, "go back to stock portmap; this overrides --install and its flags")
	flags.StringVar(&o.listen, "listen", "127.0.0.1:9651", "serve metrics and probes at this `address`; empty turns that off")
	flags.DurationVar(&o.every, "every", time.Minute, "look at the node at this `interval` even if nothing was seen to change")
	flags.StringSliceVar(&o.remove, "remove", nil, "at the start, also remove the rules of this `CONTAINER-ID`")
	flags.BoolVar(&o.dryRun, "dry-run", false, "log what would be done, and change no rule, conflist or binary")
	flags.BoolVar(&o.json, "json", false, "log in JSON")
	flags.StringVar(&o.node.ConfDir, "conf-dir", "", "`folder` of the runtime's conflists (default: found on the node)")
	flags.StringVar(&o.binDir, "bin-dir", "", "`folder` of the runtime's plugins (default: found on the node)")
	flags.StringVar(&o.node.DataDir, "data-dir", "", "`folder` of the records (default: what the conflists say)")
	flags.StringVar(&o.node.HostRoot, "host-root", "", "`folder` where a container has the host's /; other paths are then the host's")
	o.installing.BindFlags(flags)
	return command
}

// validate also makes the paths absolute, since they are opened under other roots too.
func (o *options) validate() error {
	hasInstallFlags := o.installing.HasFlags()
	switch info, err := os.Stat(o.node.HostRoot); {
	case o.node.HostRoot != "" && (err != nil || !info.IsDir()):
		return fmt.Errorf("--host-root %q is not a folder", o.node.HostRoot)
	case o.every <= 0:
		return errors.New("--every must be above zero, such as 30s")
	case slices.Contains(o.remove, ""):
		return errors.New("--remove needs a container's ID")
	case hasInstallFlags && !o.install && !o.uninstall:
		return errors.New("--wrap, --as-portmap and --binaries-only need --install")
	case o.listen != "" && !isHostAndPort(o.listen):
		return fmt.Errorf("--listen %q must be like 127.0.0.1:9651, [::1]:9651 or :9651", o.listen)
	}
	for _, path := range []*string{&o.node.ConfDir, &o.binDir, &o.node.DataDir, &o.node.HostRoot} {
		if *path != "" {
			absolute, err := filepath.Abs(*path)
			if err != nil {
				return err
			}
			*path = absolute
		}
	}
	if o.binDir != "" {
		o.node.BinDirs = []string{o.binDir}
	}
	return o.installing.Validate()
}

func isHostAndPort(address string) bool {
	_, port, malformed := net.SplitHostPort(address)
	_, unknown := net.LookupPort("tcp", port)
	return malformed == nil && unknown == nil && port != ""
}

func (o *options) logger() *logrus.Logger {
	logger := logrus.New()
	logger.Formatter = &logrus.TextFormatter{DisableColors: true}
	if o.json {
		logger.Formatter = &logrus.JSONFormatter{DisableHTMLEscape: true}
	}
	return logger
}
