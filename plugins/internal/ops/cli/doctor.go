package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
)

func (a *app) doctor() *cobra.Command {
	command := a.asRoot(&cobra.Command{
		Use:   "doctor",
		Short: "Say why host ports fail on this node",
		Long: `Show the node's iptables mode, each iptables candidate and the back end that an
ADD would use, then everything that is wrong, with its remedy. Nothing is changed.

Exit status: 0 with no errors, 1 with any, 2 for bad usage.`,
		Example: `  portmap-shim doctor
  portmap-shim doctor --json | jq -r '.findings[].code'

  # As a containerised runtime sees the node
  nsenter --mount --target "$(pidof containerd)" /opt/cni/bin/portmap-shim doctor`,
	}, func(ctx context.Context) error {
		report := doctor.Examine(ctx, a.Options)
		if report.Count(doctor.Error) > 0 {
			a.status = trouble
		}
		if a.json {
			return printJSON(report)
		}
		a.printReport(report)
		return nil
	})
	command.Flags().StringSliceVar(&a.BinDirs, "bin-dir", nil,
		"`folders` of the runtime's plugins (default: found on the node)")
	_ = command.MarkFlagDirname("bin-dir") // it fails only for a flag that does not exist
	return command
}

func (a *app) printReport(report doctor.Report) {
	for _, l := range report.Layouts {
		a.paragraph("Layout:    ", l.String())
	}
	a.paragraph("Mode:      ", fmt.Sprintf("%s (%s)", report.Mode, report.Reason))
	for _, backEnd := range report.BackEnds {
		network := ""
		if backEnd.Network != "" {
			network = " for network " + backEnd.Network
		}
		a.paragraph("Back end:  ", fmt.Sprintf("%s%s: %s", cmp.Or(backEnd.Store, "none"), network, backEnd.Reason))
	}

	fmt.Println()
	rows := []row{{cells: []string{"NAMESPACE", "PATH", "VERSION", "MODE", "STATUS"}}}
	for _, c := range report.Candidates {
		tint := plain
		if c.Rejection != nil {
			tint = red
		} else if c.Status == doctor.Chosen {
			tint = green
		}
		rows = append(rows, row{[]string{c.Namespace, c.Path, c.Version, string(c.Mode), string(c.Status)}, tint})
	}
	if len(report.Candidates) == 0 {
		fmt.Println("There is no iptables on this node.")
	} else {
		a.table(rows)
	}

	a.printFindings(report.Findings)
	fmt.Printf("\n%s, %s\n", count(report.Count(doctor.Error), "error"), count(report.Count(doctor.Warning), "warning"))
	fmt.Println("To follow one port to its pod, run: portmap-shim explain PORT --wait 60s")
}

// printFindings keeps to one screen when a hundred pods have the same trouble.
func (a *app) printFindings(findings []doctor.Finding) {
	const mostPerCode = 3
	perCode := map[doctor.Code]int{}
	for _, finding := range findings {
		if perCode[finding.Code]++; perCode[finding.Code] > mostPerCode {
			continue
		}
		tint := map[doctor.Severity]colour{doctor.Error: red, doctor.Warning: yellow}[finding.Severity]
		fmt.Printf("\n%s %s\n", a.paint(tint, string(finding.Severity)), a.paint(bold, string(finding.Code)))
		a.paragraph("  ", finding.Evidence)
		a.paragraph("  Remedy: ", finding.Remedy)
	}
	for _, code := range slices.Sorted(maps.Keys(perCode)) {
		if more := perCode[code] - mostPerCode; more > 0 {
			fmt.Printf("\nand %d more of %s, which --json lists\n", more, code)
		}
	}
}
