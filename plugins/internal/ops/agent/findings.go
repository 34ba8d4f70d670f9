package agent

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
)

const (
	// findingsInterval is how old doctor's findings get while nothing changes.
	findingsInterval = 5 * time.Minute
	// findingsDelay lets the repair that asked for new findings begin.
	findingsDelay = 500 * time.Millisecond
	// While things keep changing, doctor runs findingsBurst times, and then once in findingsPace.
	findingsBurst = 8
	findingsPace  = 10 * time.Second
)

// renewFindings asks for a run of doctor, and does not wait for it.
func (a *agent) renewFindings() {
	select {
	case a.findingsStale <- struct{}{}:
	default:
	}
}

// keepFindings runs doctor beside the other loops, since it is slow.
func (a *agent) keepFindings(ctx context.Context) {
	go a.watchRouting(ctx)
	go a.pollLegacyPolicies(ctx)
	var logged map[string]doctor.Finding
	runs := rate.NewLimiter(rate.Every(findingsPace), findingsBurst)
	for runs.Wait(ctx) == nil {
		a.awaitRepair(ctx)
		select {
		case <-a.findingsStale: // this run answers it
		default:
		}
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
		select {
		case <-ctx.Done():
		case <-a.findingsStale:
		case <-time.After(interval):
		}
	}
}

// awaitRepair keeps doctor from reporting what is being fixed, and from holding a large table in memory beside
// iptables. A repair that hangs is not waited for.
func (a *agent) awaitRepair(ctx context.Context) {
	for range findingsPace / findingsDelay {
		if !sleep(ctx, findingsDelay) || !a.repairs.isBusy.Load() {
			return
		}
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
		level := logrus.InfoLevel
		if finding.Severity == doctor.Error {
			level = logrus.WarnLevel
		}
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
