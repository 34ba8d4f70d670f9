package repair

import (
	"fmt"
	"strings"

	"github.com/sirupsen/logrus"
)

// Detail is the action's line after the verb.
func (a Action) Detail() string {
	detail := a.What
	if a.Container != "" {
		detail = fmt.Sprintf("%s of %s", detail, a.Owner)
	}
	detail += ": " + a.Why
	if a.Failure != nil {
		detail += "; " + a.Failure.Error()
	}
	return detail
}

// Sentence says what was done, or in a dry run what would be.
func (a Action) Sentence(dryRun bool) string {
	verb := strings.TrimSuffix(string(a.Kind), "e") + "ed"
	switch {
	case a.Failure != nil:
		verb = "could not " + string(a.Kind)
	case a.Kind == Keep:
		verb = "kept"
	case dryRun:
		verb = "would " + string(a.Kind)
	}
	return verb + " " + a.Detail()
}

// Log writes the action to the node's log. A teardown writes its own line.
func (a Action) Log(log *logrus.Entry) {
	if a.Kind != Keep && a.Kind != Finish {
		log.WithFields(logrus.Fields{"network": a.Network, "container": a.Container}).Info(a.Sentence(false))
	}
}
