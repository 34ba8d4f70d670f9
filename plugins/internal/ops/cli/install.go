package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// installReport is the JSON of an install or an uninstall.
type installReport struct {
	DryRun bool `json:"dryRun"`
	// Layouts are all that were found.
	Layouts []layout.Layout  `json:"layouts"`
	Actions []install.Action `json:"actions"`
	// Failure is why the command stopped early.
	Failure *cause.Error `json:"error,omitempty"`
}

func (a *app) install() *cobra.Command {
	var options install.Options
	command := a.installer(&cobra.Command{
		Use:   "install",
		Short: "Put our plugins in the place of stock's, or upgrade them",
		Long: `In every folder of plugins, put portmap-shim under the name portmap, and iptables-shim
under bridge, firewall and ptp. The originals are kept in portmap-shim.d. No conflist
has to change, running pods keep their ports, and nothing needs a restart.

The flags say what the node is to be: a name that they do not ask for is given back.
It is safe to run again, and to interrupt.`,
		Example: `  portmap-shim install --dry-run
  portmap-shim install

  # Replace portmap alone
  portmap-shim install --wrap=`,
	}, func(ctx context.Context, target install.Target) error { return install.Install(ctx, target, options) })
	options.BindFlags(command.Flags())
	completeFlag(command, "wrap", install.DefaultWrap)
	command.PreRunE = func(*cobra.Command, []string) error { return options.Validate() }
	return command
}

func (a *app) uninstall() *cobra.Command {
	var options install.Rollback
	command := a.installer(&cobra.Command{
		Use:   "uninstall",
		Short: "Go back to stock's plugins",
		Long: `Give every name back to its original. Running pods keep their ports; a mapping that
stock portmap could not remove is named.

The binaries stay under their own names until --purge finds nothing that needs them.`,
		Example: `  portmap-shim uninstall --dry-run
  portmap-shim uninstall
  portmap-shim uninstall --purge`,
	}, func(ctx context.Context, target install.Target) error { return install.Uninstall(ctx, target, options) })
	flags := command.Flags()
	flags.BoolVar(&options.Purge, "purge", false, "remove the binaries too, if no pod or conflist needs them")
	flags.BoolVar(&options.All, "all", false, "also take our plugins out where install did not put them")
	flags.BoolVar(&options.Force, "force", false, "go on even if a plugin that a network needs has no original")
	// A rollback is often install's command line with one word changed.
	const ignored = "ignored, so that install's flags may stay"
	flags.StringSlice("wrap", nil, ignored)
	flags.Bool("as-portmap", false, ignored)
	flags.Bool("binaries-only", false, ignored)
	return command
}

// installer completes either command.
func (a *app) installer(command *cobra.Command, work func(context.Context, install.Target) error) *cobra.Command {
	var target install.Target
	a.asRoot(command, func(ctx context.Context) (err error) {
		target.Source = a.OpenReadOnly(io.Discard)
		defer target.Close()
		report := installReport{DryRun: target.DryRun, Layouts: target.Layouts.All, Actions: []install.Action{}}
		if !a.json {
			a.printLayouts(report.Layouts)
		}
		target.Report = func(action install.Action) {
			if report.Actions = append(report.Actions, action); !a.json {
				a.printInstallAction(action, target.DryRun)
			}
		}
		switch err = work(ctx, target); {
		case errors.Is(err, install.ErrIncomplete):
			err, a.status = nil, trouble
		case err != nil:
			report.Failure = cause.Of(err)
		case len(report.Actions) == 0 && !a.json:
			fmt.Println("Nothing needs to change.")
		}
		if a.json {
			return cmp.Or(printJSON(report), err)
		}
		return err
	})
	const binDirUsage = "use only this `folder` of plugins; may be repeated (default: all on the node)"
	command.Flags().Func("bin-dir", binDirUsage, func(dir string) error {
		if dir != "" {
			a.BinDirs = append(a.BinDirs, dir)
		}
		return nil
	})
	command.Flags().BoolVar(&target.DryRun, "dry-run", false, "print what would be done, and change nothing")
	_ = command.MarkFlagDirname("bin-dir") // it fails only for a flag that does not exist
	return command
}

// printLayouts says what was found, unless the flags leave nothing to say.
func (a *app) printLayouts(layouts []layout.Layout) {
	for _, l := range layouts {
		if a.ConfDir == "" || a.BinDirs == nil && !slices.Equal(l.BinDirs, []string{netconf.DefaultBinDir}) {
			fmt.Println("found", printable(l.String()))
		}
	}
}

func (a *app) printInstallAction(action install.Action, dryRun bool) {
	verb, tint := tense(string(action.Kind), dryRun, action.Failure)
	object, detail := action.Path, action.Detail
	switch {
	case action.Failure != nil && action.Failure.Kind == cause.Unknown:
		detail = action.Failure.Summary // which has its own remedy
	case action.Failure != nil:
		detail = action.Failure.Error()
	case action.Kind == install.Note:
		verb, tint = "note:", yellow
	case action.Kind == install.Strand:
		verb, tint, object = "stock portmap could not remove", yellow, "the ports of "+action.String()
	}
	if object != "" && detail != "" {
		object += ": "
	}
	fmt.Println(a.paint(tint, verb), printable(object+detail))

	switch {
	case !dryRun || action.Diff == "":
	case a.width == 0:
		// Exact, so that patch can apply it.
		fmt.Print(action.Diff)
	default:
		fmt.Println(printableLines(action.Diff))
	}
}
