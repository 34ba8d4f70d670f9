package doctor

import "github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"

// Severity says whether a finding fails the check.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Code is the stable name of a kind of finding.
type Code string

// The codes.
const (
	NoUsableIptables     Code = "no-usable-iptables"
	NoBackEnd            Code = "no-back-end"
	SplitModes           Code = "split-modes"
	VersionsDiffer       Code = "versions-differ"
	KnownBadVersion      Code = "known-bad-version"
	LockNotShared        Code = "lock-not-shared"
	LockIsFolder         Code = "lock-is-folder"
	NoLoopbackGuard      Code = "no-loopback-guard"
	LockHeld             Code = "lock-held"
	MissingCapability    Code = "missing-capability"
	MissingKernelFeature Code = "missing-kernel-feature"

	UnreadableRules Code = "unreadable-rules"
	PendingTeardown Code = "pending-teardown"
	DeadOwner       Code = "dead-owner"
	UnknownOwner    Code = "unknown-owner"
	ShadowedPort    Code = "shadowed-port"
	MissingRules    Code = "missing-rules"
	NewerRecord     Code = "newer-record"
	DamagedRecord   Code = "damaged-record"

	NoConflist         Code = "no-conflist"
	UnreadableConflist Code = "unreadable-conflist"
	NoPortMappings     Code = "no-port-mappings"
	PluginMissing      Code = "plugin-missing"
	PluginVersion      Code = "plugin-version"
	BadValue           Code = "bad-value"
	MistypedKey        Code = "mistyped-key"
	MarkChainMissing   Code = "mark-chain-missing"
	UnwrappedPlugin    Code = "unwrapped-plugin"
	BadNetworkName     Code = "bad-network-name"
	UnknownLayout      Code = "unknown-layout"
	NotInstalled       Code = "not-installed"
	Outdated           Code = "outdated"

	Diverted       Code = "diverted"
	ForwardingOff  Code = "forwarding-off"
	ForwardDrop    Code = "forward-drop"
	HostPortInUse  Code = "host-port-in-use"
	AddressMissing Code = "address-missing"
	Unreachable    Code = "unreachable"
	NotListening   Code = "not-listening"
	NoPodAddress   Code = "no-pod-address"
)

// Finding is one thing that is wrong with the node.
type Finding struct {
	Code     Code     `json:"code"`
	Severity Severity `json:"severity"`
	Evidence string   `json:"evidence"`
	Remedy   string   `json:"remedy"`
	// Ports are the pods' ports that it is about; none if it is about the node.
	Ports []inventory.Row `json:"ports,omitempty"`
}
