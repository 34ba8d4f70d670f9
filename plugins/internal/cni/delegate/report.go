package delegate

import (
	"encoding/json"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// commandFailure is an iptables command that could not be carried out.
type commandFailure struct {
	IPv6  bool         `json:"ipv6"`
	Cause *cause.Error `json:"cause"`
}

// IsUnusable reports whether a command's failure says that iptables could not give an answer at all.
func IsUnusable(result xtables.Result, err error) bool {
	answered := result.Status != 0 && cause.Is(err, cause.Unknown, cause.KernelUnsupported, cause.TableIncompatible)
	return err != nil && !answered
}

// Report tells the wrapper, if there is one, that iptables was unusable. Plugins
// hide that: some pass over their rules and report success.
func Report(family xtables.Family, failure *cause.Error) {
	pipe, err := os.OpenFile(os.Getenv(reportVariable), os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0)
	if err == nil {
		defer pipe.Close()
		// A pipe that is full has reports enough, and the caller has this one on stderr too.
		_ = pipe.SetWriteDeadline(time.Now().Add(time.Second))
		_ = json.NewEncoder(pipe).Encode(commandFailure{family == xtables.IPv6, failure})
	}
}

// readReport returns the first failure, leaving IPv6 out unless it matters.
func (l links) readReport(ipv6Matters bool) error {
	_ = l.report.SetReadDeadline(time.Now().Add(time.Second)) // a command that outlives the delegate may have the pipe open
	decoder := json.NewDecoder(l.report)
	for {
		var found commandFailure
		if decoder.Decode(&found) != nil {
			return nil
		}
		if found.Cause != nil && (ipv6Matters || !found.IPv6) {
			return found.Cause
		}
	}
}
