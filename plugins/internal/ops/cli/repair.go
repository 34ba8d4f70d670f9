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
		r := repair.Open(ctx, a.Options, options, os.Stderr)
		defer r.Close()
		r.Report = func(action repair.Action) {
			if verb, tint := tense(string(action.Kind), options.DryRun, action.Failure); !a.json {
				fmt.Println(a.paint(tint, verb), printable(action.Detail()))
			}
			r.Log(action)
		}
		err := r.Run(ctx)
		if r.Failed || ctx.Err() != nil {
			a.status = trouble
		}
		switch {
		case a.json:
			return errors.Join(err, printJSON(repairReport{options.DryRun, r.Actions}))
		case len(r.Actions) == 0 && err == nil:
			fmt.Println("Nothing needs repair.")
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
