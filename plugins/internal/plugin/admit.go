package plugin

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// firstVersion is the CNI version that brought a verb in.
var firstVersion = map[Verb]string{Check: "0.4.0", GC: "1.1.0", Status: "1.1.0"}

// refusal is a call that breaks the CNI protocol, with the code that the protocol has for that.
type refusal struct {
	code uint
	error
}

func (r refusal) Unwrap() error { return r.error }

func refuse(code uint, problem string) error {
	return refusal{code, cause.New(cause.InvalidConfig, problem).WithRemedy("correct the network's configuration, or the runtime's call")}
}

// admit makes the checks that the CNI library's skel would, with its codes. That
// reads a request of any size, and refuses the node's own namespace only after
// ADD has written the rules.
func admit(call *Call) error {
	_, badName := call.Request.Network()
	cniVersion, badVersion := call.Request.Version()
	var undecodable error
	if err := cmp.Or(badName, badVersion); err != nil {
		undecodable = refusal{types.ErrDecodingFailure, err}
	}
	return cmp.Or(admitVariables(call), undecodable, fromLibrary(utils.ValidateNetworkName(call.ID.Network)),
		admitVersion(call.Verb, cniVersion), admitNamespace(call))
}

func fromLibrary(failure *types.Error) error {
	switch {
	case failure == nil:
		return nil
	case failure.Details == "":
		return refuse(failure.Code, strings.TrimSuffix(failure.Msg, ":"))
	}
	return refuse(failure.Code, fmt.Sprintf("%s: %.200q", failure.Msg, failure.Details))
}

func admitVariables(call *Call) error {
	needed := []string{"CNI_PATH"}
	if call.Verb.isForPod() {
		needed = append(needed, "CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME")
	}
	if missing := slices.DeleteFunc(needed, func(name string) bool { return os.Getenv(name) != "" }); len(missing) > 0 {
		return refuse(types.ErrInvalidEnvironmentVariables, "the runtime did not set "+strings.Join(missing, ", "))
	}
	if !call.Verb.isForPod() {
		return nil
	}
	return fromLibrary(cmp.Or(utils.ValidateContainerID(call.ID.Container), utils.ValidateInterfaceName(call.ID.Interface)))
}

func admitVersion(verb Verb, cniVersion string) error {
	spoken := version.All.SupportedVersions()
	spoken = spoken[max(0, slices.Index(spoken, firstVersion[verb])):]
	if !slices.Contains(spoken, cniVersion) {
		return refuse(types.ErrIncompatibleCNIVersion, fmt.Sprintf("cniVersion %.40q: %s needs one of %s", cniVersion, verb, strings.Join(spoken, ", ")))
	}
	return nil
}

func admitNamespace(call *Call) error {
	if override := os.Getenv("CNI_NETNS_OVERRIDE"); call.Verb != Add || override == "1" || strings.EqualFold(override, "true") {
		return nil
	}
	pods, _ := os.Stat(call.Netns)
	if ours, _ := os.Stat("/proc/self/ns/net"); os.SameFile(pods, ours) {
		return refuse(types.ErrInvalidNetNS, fmt.Sprintf("CNI_NETNS %q is the node's own network namespace", call.Netns))
	}
	return nil
}
