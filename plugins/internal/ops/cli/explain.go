package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain"
)

// longestWait keeps a forgotten trace from running for days.
const longestWait = 24 * time.Hour

func (a *app) explain() *cobra.Command {
	var query explain.Query
	command := a.asRoot(&cobra.Command{
		Use:   "explain [HOSTIP:]PORT[/PROTOCOL]",
		Short: "Say why one host port works or does not",
		Long: `Follow one host port from the node's address to the socket in the pod, and end
with a verdict, its evidence and a remedy. The protocol is tcp, udp or sctp, and
tcp by default.

Without --wait, no rule is changed: explain reads the node and connects from it.
With --wait, the kernel also traces the first real connection to the port, which
shows the rule that drops or diverts it. The trace is gone afterwards.

Exit status: 0 for the verdict ok, 1 for any other, 2 for bad usage.`,
		Example: `  portmap-shim explain 8080
  portmap-shim explain 8080 --wait 60s
  portmap-shim explain 192.0.2.1:53/udp --wait 60s --from 198.51.100.7
  portmap-shim explain '[::]:8080' --json | jq -r .verdict.code`,
	}, func(ctx context.Context) error {
		source := a.OpenReadOnly(io.Discard)
		defer source.Close()
		query.Waiting = func(port explain.HostPort) {
			fmt.Fprintf(os.Stderr, "Waiting up to %s for a connection to %s. Connect now.\n", query.Wait, port)
		}
		report, err := explain.Explain(ctx, source, query)
		if report.Verdict.Code != explain.OK {
			a.status = trouble
		}
		switch {
		case ctx.Err() != nil:
			a.complain("interrupted before there was a verdict")
		case err != nil:
			return err
		case a.json:
			return printJSON(report)
		default:
			a.printExplanation(report)
		}
		return nil
	})
	flags := command.Flags()
	flags.DurationVar(&query.Wait, "wait", 0, "wait up to this `duration` for a connection to trace")
	from := flags.String("from", "", "the `address` of the client to follow")
	command.Args = func(_ *cobra.Command, args []string) (err error) {
		if len(args) != 1 {
			return errors.New("name one host port, such as 8080, 53/udp or 192.0.2.1:8080")
		}
		if query.Port, err = explain.ParseHostPort(args[0]); err != nil {
			return err
		}
		if flags.Changed("wait") && (query.Wait <= 0 || query.Wait > longestWait) {
			return errors.New("--wait must be above zero and at most 24h, such as 60s")
		}
		if !flags.Changed("from") {
			return nil
		}
		if query.From, err = explain.ParseAddress(*from); err != nil || query.From.IsUnspecified() {
			return fmt.Errorf("--from %q must be the IP address of one client", *from)
		}
		if host := query.Port.Address; host.IsValid() && host.Is4() != query.From.Is4() {
			return fmt.Errorf("a client at %s cannot connect to %s, which is in the other address family", query.From, host)
		}
		return nil
	}
	return command
}

// printExplanation does not fold rules and commands, so that they can be searched for and pasted.
func (a *app) printExplanation(report explain.Report) {
	for _, step := range report.Steps {
		status, tint := string(step.Status), green
		switch step.Status {
		case explain.Fail:
			status, tint = strings.ToUpper(status), red
		case explain.Note:
			tint = yellow
		}
		if step.Detail == report.Verdict.Detail {
			step.Detail = "see the evidence below"
		}
		fmt.Print(a.paint(tint, fmt.Sprintf("%-4s ", status)))
		a.continued(5, fmt.Sprintf("%-11s", step.Name), step.Detail)
	}

	verdict, tint := report.Verdict, red
	if verdict.Code == explain.OK {
		tint = green
	}
	fmt.Println("\nVerdict: " + a.paint(tint, string(verdict.Code)))
	a.passage("Evidence: "+verdict.Detail, verdict.Rules)
	a.passage("Remedy: "+verdict.Advice, verdict.Commands)
}

// passage prints a text, and below it the lines that it leads up to.
func (s screen) passage(text string, lines []string) {
	end := ":"
	if len(lines) == 0 {
		end = "."
	}
	s.paragraph("  ", text+end)
	for _, line := range lines {
		fmt.Println("    " + s.paint(bold, line))
	}
}
