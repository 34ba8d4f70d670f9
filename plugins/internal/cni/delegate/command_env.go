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

// IsWrapped reports whether this process runs below the wrapper, which has then chosen its iptables.
func IsWrapped() bool { return os.Getenv(deadlineVariable) != "" }

// InCommandTerms puts the variables in place of the keys that a message names,
// unless the command runs under the wrapper, whose keys they are.
func InCommandTerms(message string) string {
	if IsWrapped() {
		return message
	}
	terms := strings.NewReplacer(`"iptablesMode"`, modeVariable, `"hostRoot"`, hostRootVariable, `"timeout"`, timeoutVariable)
	return terms.Replace(message)
}

// CommandSettings returns the settings of the iptables command.
func CommandSettings() (config.Settings, error) {
	asJSON := func(variable string) (text []byte) {
		if value := os.Getenv(variable); value != "" {
			text, _ = json.Marshal(value)
		}
		return text
	}
	var request config.Request
	request.IptablesMode = asJSON(modeVariable)
	request.HostRoot = asJSON(hostRootVariable)
	request.Timeout = asJSON(timeoutVariable)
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
