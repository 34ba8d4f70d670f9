package plugin

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// newProtocolError is for a call that breaks the CNI protocol. It wraps the answer, which has the protocol's code for that.
func newProtocolError(code uint, problem string) error {
	failure := cause.New(cause.InvalidConfig, problem).WithRemedy("correct the network's configuration, or the runtime's call")
	failure.Err = types.NewError(code, logging.Message(failure), "")
	return failure
}

// explain gives one of skel's refusals a cause and a remedy.
func (p *Plugin) explain(refusal *types.Error) error {
	problem := fmt.Sprintf("%.200s", strings.TrimSuffix(refusal.Msg, ":"))
	switch cniVersion, _ := p.request.Version(); {
	case refusal.Code == types.ErrIncompatibleCNIVersion:
		problem = fmt.Sprintf("cniVersion %.40q: %.200s", cniVersion, refusal)
	case refusal.Details != "":
		problem += fmt.Sprintf(": %.200q", refusal.Details)
	}
	return newProtocolError(refusal.Code, problem)
}

// refuseNodeNetns makes a check that skel makes only after ADD has written the rules.
func (c *Call) refuseNodeNetns() error {
	override := os.Getenv("CNI_NETNS_OVERRIDE")
	if c.Verb != Add || override == "1" || strings.EqualFold(override, "true") {
		return nil
	}
	pods, _ := os.Stat(c.Netns)
	if nodes, _ := os.Stat("/proc/self/ns/net"); os.SameFile(pods, nodes) {
		problem := fmt.Sprintf("CNI_NETNS %q is the node's own network namespace", c.Netns)
		return newProtocolError(types.ErrInvalidNetNS, problem)
	}
	return nil
}

// toCNIError gives a failure its CNI code. Runtimes show only the message.
func toCNIError(verb Verb, err error) *types.Error {
	if coded, ok := errors.AsType[*types.Error](err); ok {
		return coded
	}
	code := types.ErrInternal
	switch {
	case errors.Is(err, config.ErrMalformed):
		code = types.ErrDecodingFailure
	case verb == Status:
		code = types.ErrPluginNotAvailable
	case cause.Is(err, cause.InvalidConfig):
		code = types.ErrInvalidNetworkConfig
	case cause.Is(err, cause.LockTimeout, cause.ResourceExhausted):
		code = types.ErrTryAgainLater
	}
	return types.NewError(code, logging.Message(err), "")
}
