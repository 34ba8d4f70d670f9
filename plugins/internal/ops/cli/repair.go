package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

// repairReport is the JSON of one pass.
type repairReport struct {
	DryRun  bool            `json:"dryRun"`
	Actions []repair.Action `json:"actions"`
}

func (a *app) repair() *cobra.Command {
	var options repair.Options
	command := a.asRoot(&cobra.Command{
		Use:   "repair",
		Short: "Finish pending teardowns, remove dead pods' rules and restore live pods'",
		Long: `Finish pending teardowns, remove the rules of pods that are proven dead, and
restore the rules that a running pod has lost. Each thing done is printed.
It is safe while pods are being added and deleted.

Rules whose pod cannot be judged are kept, unless --remove names it.`,
		Example: `  portmap-shim repair --dry-run
  portmap-shim repair --remove 5e65fb84867a`,
	}, func(ctx context.Context) error {
		s := repair.Open(a.Options, options.DryRun, os.Stderr)
		defer s.Close()
		actions, failed := []repair.Action{}, false
		err := repair.Run(ctx, s, options, func(action repair.Action) {
			actions = append(actions, action)
			failed = failed || action.Failure != nil
			if verb, tint := tense(string(action.Kind), options.DryRun, action.Failure); !a.json {
				fmt.Println(a.paint(tint, verb), printable(action.Detail()))
			}
			action.Log(s.Node.Log)
		})
		switch {
		case a.json:
			err = errors.Join(err, printJSON(repairReport{options.DryRun, actions}))
		case len(actions) == 0 && err == nil:
			fmt.Println("Nothing needs repair.")
		}
		if err == nil && (ctx.Err() != nil || failed) {
			return errReported
		}
		return err
	})
	flags := command.Flags()
	flags.BoolVar(&options.DryRun, "dry-run", false, "print what would be done, and change nothing")
	flags.StringSliceVar(&options.Remove, "remove", nil, "also remove the rules of this `CONTAINER-ID`, as list shows it")
	command.PreRunE = func(*cobra.Command, []string) error {
		if flags.Changed("remove") && (len(options.Remove) == 0 || slices.Contains(options.Remove, "")) {
			return errors.New("--remove needs a container's ID")
		}
		return nil
	}
	return command
}
