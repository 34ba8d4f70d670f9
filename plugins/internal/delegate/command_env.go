package delegate

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
)

// The iptables command has no request, so its keys come as variables.
const (
	modeVariable     = "IPTABLES_SHIM_MODE"
	hostRootVariable = "IPTABLES_SHIM_HOST_ROOT"
	timeoutVariable  = "IPTABLES_SHIM_TIMEOUT"
	// The wrapper alone sets these two.
	deadlineVariable = "IPTABLES_SHIM_DEADLINE"
	reportVariable   = "IPTABLES_SHIM_REPORT"
)

func variableFor() map[string]string {
	return map[string]string{"iptablesMode": modeVariable, "hostRoot": hostRootVariable, "timeout": timeoutVariable}
}

// InCommandTerms puts the variables in place of the keys that a message names,
// unless the command runs under the wrapper, whose keys they are.
func InCommandTerms(message string) string {
	if os.Getenv(reportVariable) == "" {
		for key, variable := range variableFor() {
			message = strings.ReplaceAll(message, strconv.Quote(key), variable)
		}
	}
	return message
}

// CommandSettings returns the settings of the iptables command.
func CommandSettings() (config.Settings, error) {
	keys := map[string]string{}
	for key, variable := range variableFor() {
		if value := os.Getenv(variable); value != "" {
			keys[key] = value
		}
	}
	text, _ := json.Marshal(keys)
	request, _ := config.Parse(text)
	settings, err := request.Settings()
	if err != nil {
		err = cause.Of(err).WithRemedy(fmt.Sprintf("correct %s, %s or %s", modeVariable, hostRootVariable, timeoutVariable))
	}
	return settings, err
}

// CommandDeadline is the wrapper's, or else the timeout from now.
func CommandDeadline(settings config.Settings) time.Time {
	if nanoseconds, unset := strconv.ParseInt(os.Getenv(deadlineVariable), 10, 64); unset == nil {
		return time.Unix(0, nanoseconds)
	}
	return time.Now().Add(settings.Timeout)
}

// commandFailure is an iptables command that could not be carried out.
type commandFailure struct {
	IPv6  bool         `json:"ipv6"`
	Cause *cause.Error `json:"cause"`
}

// Report tells the wrapper, if there is one, that iptables was unusable. Plugins
// hide that: some pass over their rules and report success.
func Report(family xtables.Family, failure *cause.Error) {
	file, err := os.OpenFile(os.Getenv(reportVariable), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		defer file.Close()
		_ = json.NewEncoder(file).Encode(commandFailure{family == xtables.IPv6, failure}) // the caller has it on stderr too
	}
}

// readReport returns the first failure, leaving IPv6 out unless it matters.
func readReport(path string, ipv6Matters bool) error {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	for decoder := json.NewDecoder(file); ; {
		var found commandFailure
		if decoder.Decode(&found) != nil {
			return nil
		}
		if found.Cause != nil && (ipv6Matters || !found.IPv6) {
			return found.Cause
		}
	}
}
