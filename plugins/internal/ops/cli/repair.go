package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// repairReport is the JSON of one pass.
type repairReport struct {
	DryRun  bool            `json:"dryRun"`
	Actions []repair.Action `json:"actions"`
}

func (a *app) repair() *cobra.Command {
	var options repair.Options
	var every time.Duration
	command := a.asRoot(&cobra.Command{
		Use:   "repair",
		Short: "Finish pending teardowns, remove dead pods' rules and restore live pods'",
		Long: `Finish pending teardowns, remove the rules of pods that are proven dead, and
restore the rules that a running pod has lost. Each thing done is printed.
It is safe while pods are being added and deleted.

Rules whose pod cannot be judged are kept, unless --remove names it.`,
		Example: `  portmap-shim repair --dry-run
  portmap-shim repair --remove 5e65fb84867a
  portmap-shim repair --every 30s`,
	}, func(ctx context.Context) error {
		if every > 0 {
			a.repairEvery(ctx, every, options)
			return nil
		}
		return a.repairOnce(ctx, options)
	})
	flags := command.Flags()
	flags.BoolVar(&options.DryRun, "dry-run", false, "print what would be done, and change nothing")
	flags.DurationVar(&every, "every", 0, "repeat at this `interval` until stopped")
	flags.StringSliceVar(&options.Remove, "remove", nil, "also remove the rules of this `CONTAINER-ID`, as list shows it")
	command.MarkFlagsMutuallyExclusive("every", "remove")
	command.PreRunE = func(*cobra.Command, []string) error {
		if flags.Changed("every") && every <= 0 {
			return errors.New("--every must be above zero, such as 30s")
		}
		if flags.Changed("remove") && (len(options.Remove) == 0 || slices.Contains(options.Remove, "")) {
			return errors.New("--remove needs a container's ID")
		}
		return nil
	}
	return command
}

func (a *app) repairOnce(ctx context.Context, options repair.Options) error {
	actions, err := a.repairPass(ctx, options, nil)
	switch {
	case a.json:
		err = errors.Join(err, printJSON(a.out, repairReport{options.DryRun, actions}))
	case len(actions) == 0 && err == nil:
		a.out.line("Nothing needs repair.")
	}
	if err == nil && (ctx.Err() != nil || slices.ContainsFunc(actions, func(action repair.Action) bool { return action.Failure != nil })) {
		return errReported
	}
	return err
}

// repairEvery says once, and not at every pass, what stays as it is.
func (a *app) repairEvery(ctx context.Context, interval time.Duration, options repair.Options) {
	standing := &standing{}
	for {
		actions, err := a.repairPass(ctx, options, standing)
		if err != nil && standing.isNews(logging.Message(err)) {
			complain(err)
		}
		if a.json && len(actions) > 0 {
			_ = json.NewEncoder(a.out).Encode(repairReport{options.DryRun, actions}) // the log has them too
		}
		standing.before, standing.now = standing.now, nil
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
	}
}

// standing is what the last pass and this one have left undone.
type standing struct{ before, now []string }

func (s *standing) isNews(what string) bool {
	if s == nil {
		return true
	}
	s.now = append(s.now, what)
	return !slices.Contains(s.before, what)
}

// repairPass opens the node anew, so that it sees binaries and conflists as they are now.
func (a *app) repairPass(ctx context.Context, options repair.Options, standing *standing) ([]repair.Action, error) {
	access, log := state.ReadWrite, logging.New(os.Stderr).WithField("verb", "repair")
	if options.DryRun {
		access = state.ReadOnly
	}
	s := inventory.Open(a.Options, access, log)
	defer s.Close()
	if !options.DryRun {
		logging.AddFile(log, s.Node.Host, s.Node.Settings.LogFile, s.Node.Settings.LogLevel)
	}
	actions := []repair.Action{}
	_, err := repair.Run(ctx, s, options, func(action repair.Action) {
		undone := options.DryRun || action.Kind == repair.Keep || action.Failure != nil
		if undone && !standing.isNews(fmt.Sprint(action.Kind, action.Container, action.Network, action.What)) {
			return
		}
		actions = append(actions, action)
		if verb, tint := tense(string(action.Kind), options.DryRun, action.Failure); !a.json {
			a.out.line(a.out.paint(tint, verb) + " " + printable(action.Detail()))
		}
		action.Log(log)
	})
	return actions, err
}
