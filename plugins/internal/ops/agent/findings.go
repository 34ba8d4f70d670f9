package agent

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
)

const (
	// findingsInterval is how old doctor's findings get while nothing changes.
	findingsInterval = 5 * time.Minute
	// While things keep changing, doctor runs findingsBurst times, and then once in findingsPace.
	findingsBurst = 8
	findingsPace  = 10 * time.Second
)

// keepFindings runs doctor beside the other loops, since it is slow.
func (a *agent) keepFindings(ctx context.Context) {
	var logged map[string]doctor.Finding
	runs := rate.NewLimiter(rate.Every(findingsPace), findingsBurst)
	for runs.Wait(ctx) == nil {
		// Beside a pass, doctor would report what is being fixed, and hold a large table in memory beside iptables.
		await(ctx, findingsPace, a.isBetweenPasses.Load)
		a.findingsStale.Store(false)
		report := doctor.Examine(ctx, a.node)
		if ctx.Err() != nil {
			return // the report would blame the node for the commands that were cut off
		}
		logged = a.logChanges(logged, report.Findings)
		a.metrics.setFindings(report.Findings)
		a.events.report(report)
		interval := findingsInterval
		if slices.ContainsFunc(report.Findings, killsPorts) {
			interval = findingsPace // nothing watches for a cure
		}
		await(ctx, interval, a.findingsStale.Load)
	}
}

func killsPorts(finding doctor.Finding) bool {
	return finding.Severity == doctor.Error && len(finding.Ports) > 0
}

// quantities matches the ages, counts and PIDs in a finding's evidence, which change while it lasts.
var quantities = regexp.MustCompile(` (\d+[hms]*)+\b`)

// keyOf tells a finding from the others for as long as it lasts.
func keyOf(finding doctor.Finding) string {
	return fmt.Sprint(finding.Code, finding.Severity, quantities.ReplaceAllString(finding.Evidence, ""))
}

// logChanges logs the findings that have appeared and gone, and returns the present ones by key.
func (a *agent) logChanges(before map[string]doctor.Finding, findings []doctor.Finding) map[string]doctor.Finding {
	now := map[string]doctor.Finding{}
	for _, finding := range findings {
		key := keyOf(finding)
		now[key] = finding
		if _, isKnown := before[key]; isKnown {
			continue
		}
		level := levelOf(finding.Severity == doctor.Error)
		a.log.WithField("code", finding.Code).Logf(level, "doctor has a new %s: %s", finding.Severity, describe(finding))
	}
	for key, finding := range before {
		if _, lasts := now[key]; !lasts {
			a.log.WithField("code", finding.Code).Infof("doctor's %s is gone: %s", finding.Severity, finding.Evidence)
		}
	}
	return now
}

func describe(finding doctor.Finding) string {
	return fmt.Sprintf("%s: %s. Remedy: %s", finding.Code, finding.Evidence, finding.Remedy)
}
