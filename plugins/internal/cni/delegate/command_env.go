package delegate

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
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

var variableFor = map[string]string{"iptablesMode": modeVariable, "hostRoot": hostRootVariable, "timeout": timeoutVariable}

// IsWrapped reports whether this process runs below the wrapper, which has then chosen its iptables.
func IsWrapped() bool { return os.Getenv(deadlineVariable) != "" }

// InCommandTerms puts the variables in place of the keys that a message names,
// unless the command runs under the wrapper, whose keys they are.
func InCommandTerms(message string) string {
	if !IsWrapped() {
		for key, variable := range variableFor {
			message = strings.ReplaceAll(message, strconv.Quote(key), variable)
		}
	}
	return message
}

// CommandSettings returns the settings of the iptables command.
func CommandSettings() (config.Settings, error) {
	keys := map[string]string{}
	for key, variable := range variableFor {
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
