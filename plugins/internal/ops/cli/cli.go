// Package cli is the operator's tool: flags, help and printing. The work is done
// in the packages that the commands are named after.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// The exit statuses.
const (
	trouble  = 1
	badUsage = 2
)

// app is what all commands share.
type app struct {
	inventory.Options
	screen
	json bool
	// status is the exit status of a command whose command line was good.
	status int
}

// Main runs a command, and returns the exit status.
func Main(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	a := &app{screen: detectScreen()}
	root := a.root()
	root.SetArgs(args)
	if command, err := root.ExecuteContextC(ctx); err != nil {
		fmt.Fprintf(os.Stderr, "portmap-shim: %s\nRun '%s --help' for usage.\n",
			printableLines(err.Error()), command.CommandPath())
		return badUsage
	}
	return a.status
}

// complain says why a command fails. An error that reaches cobra would count as bad usage.
func (a *app) complain(message string) {
	fmt.Fprintln(os.Stderr, "portmap-shim:", printable(message))
	a.status = trouble
}

// conclude complains of an error, if there is one.
func (a *app) conclude(err error) {
	if err != nil {
		a.complain(logging.Message(err))
	}
}

// Command returns the tree of commands, for the man pages.
func Command() *cobra.Command { return new(app).root() }

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "portmap-shim",
		Short: "Look after the host ports of this node",
		Long: `portmap-shim forwards host ports to pods. A container runtime calls it as a CNI
plugin; these commands are for the node's operator.

Exit status: 0 on success, 1 on trouble, 2 for bad usage.`,
		Example: `  portmap-shim install
  portmap-shim doctor`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	// cobra's own --version needs a template for this output, and text/template makes
	// the linker keep every method of every type: a larger binary, which starts later.
	wantsVersion := root.Flags().BoolP("version", "v", false, "print the release and the commit")
	root.RunE = func(command *cobra.Command, args []string) error {
		if !*wantsVersion {
			return command.Help()
		}
		a.printVersion(command, args)
		return nil
	}
	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print JSON")
	// The agent's container sets these variables, so that commands work there as they are printed.
	flags.StringVar(&a.ConfDir, "conf-dir", os.Getenv("PORTMAP_SHIM_CONF_DIR"),
		"`folder` of the conflists (default: detected)")
	flags.StringVar(&a.DataDir, "data-dir", "", "`folder` of the records (default: as configured)")
	flags.StringVar(&a.HostRoot, "host-root", os.Getenv("PORTMAP_SHIM_HOST_ROOT"),
		"`folder` of the host's /, where all paths then are")
	for _, name := range []string{"conf-dir", "data-dir", "host-root"} {
		_ = root.MarkPersistentFlagDirname(name) // it fails only for a flag that does not exist
	}
	root.AddCommand(a.explain(), a.doctor(), a.list(), a.repair(), a.install(), a.uninstall(), a.version())
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = func(_ *cobra.Command, topic []string) error {
		_, _, err := root.Find(topic)
		return err
	}
	root.InitDefaultCompletionCmd()
	// cobra checks the arguments only of a command that can run.
	completion, _, _ := root.Find([]string{"completion"})
	completion.RunE = func(*cobra.Command, []string) error { return errors.New("name a shell: bash, zsh or fish") }
	return root
}

// asRoot completes a command that works on the node.
func (a *app) asRoot(command *cobra.Command, run func(context.Context) error) *cobra.Command {
	command.Args, command.ValidArgsFunction = cobra.NoArgs, cobra.NoFileCompletions
	command.RunE = func(command *cobra.Command, _ []string) error {
		if dir := os.Getenv("PORTMAP_SHIM_BIN_DIR"); dir != "" && a.BinDirs == nil {
			a.BinDirs = []string{dir}
		}
		if err := a.ResolvePaths(); err != nil {
			return err
		}
		if os.Geteuid() != 0 {
			a.complain(command.Name() + " must run as root, to reach the kernel's rules; try sudo")
		} else if err := a.checkNodeIsVisible(); err != nil {
			a.conclude(err)
		} else {
			a.conclude(run(command.Context()))
		}
		return nil
	}
	return command
}

func completeFlag(command *cobra.Command, name string, values []string) {
	// It fails only for a flag that does not exist.
	_ = command.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}

func (a *app) version() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the release and the commit", Example: "  portmap-shim version --json",
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		Run: a.printVersion,
	}
}

func (a *app) printVersion(*cobra.Command, []string) {
	if a.json {
		a.conclude(printJSON(plugin.CurrentRelease()))
	} else {
		fmt.Println("portmap-shim", plugin.CurrentRelease())
	}
}
