// Package cause gives a failure a stable name, the evidence for it and one
// remedy, in a message that stands alone. Container runtimes show an operator
// nothing but that message.
package cause

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"
)

// Kind is the stable name of a root cause.
type Kind string

// The root causes.
const (
	BinaryMissing     Kind = "binary-missing"
	BinaryBroken      Kind = "binary-broken"
	ModeMismatch      Kind = "mode-mismatch"
	KernelUnsupported Kind = "kernel-unsupported"
	TableIncompatible Kind = "table-incompatible"
	PermissionDenied  Kind = "permission-denied"
	LockTimeout       Kind = "lock-timeout"
	CommandTimeout    Kind = "command-timeout"
	ResourceExhausted Kind = "resource-exhausted"
	InvalidConfig     Kind = "invalid-config"
	VersionSkew       Kind = "version-skew"
	StaleState        Kind = "stale-state"
	Unknown           Kind = "unknown"
)

// Kinds lists every root cause.
func Kinds() []Kind {
	return []Kind{
		BinaryMissing, BinaryBroken, ModeMismatch, KernelUnsupported, TableIncompatible, PermissionDenied,
		LockTimeout, CommandTimeout, ResourceExhausted, InvalidConfig, VersionSkew, StaleState, Unknown,
	}
}

// Remedy is what usually fixes a failure of this kind.
func (k Kind) Remedy() string {
	switch k {
	case BinaryMissing:
		return `install it on the host, or set "hostRoot"`
	case BinaryBroken:
		return "reinstall that program and its libraries"
	case ModeMismatch:
		return `install iptables for that mode, or set "iptablesMode"`
	case KernelUnsupported:
		return "load the missing kernel module"
	case TableIncompatible:
		return "move the native nftables rules out of iptables' tables, or upgrade iptables"
	case PermissionDenied:
		return "run as root, with that capability"
	case LockTimeout:
		return `retry, or raise "timeout"`
	case CommandTimeout:
		return `find out why it hangs, or raise "timeout"`
	case ResourceExhausted:
		return "retry, or raise the runtime's limits on open files, processes and memory"
	case InvalidConfig:
		return "correct the network's configuration"
	case VersionSkew:
		return "install the newer release again"
	case StaleState:
		return "run `portmap-shim repair`"
	default:
		return "run `portmap-shim doctor`"
	}
}

// Evidence is what was seen of a program that failed. Any part may be empty.
type Evidence struct {
	Path       string `json:"path,omitempty"`
	Namespace  string `json:"namespace,omitempty"`
	Version    string `json:"version,omitempty"`
	ExitStatus int    `json:"exitStatus,omitempty"`
	// Stderr is as the program printed it.
	Stderr string `json:"stderr,omitempty"`
}

// maxQuotedStderr keeps a program that floods stderr from burying the remedy.
const maxQuotedStderr = 1000

// String puts the evidence on one line, with the start of a long stderr.
func (e Evidence) String() string {
	var parts []string
	if e.Path != "" {
		parts = append(parts, strings.TrimSpace(e.Path+" "+e.Version))
	}
	if e.Namespace != "" {
		parts = append(parts, "namespace "+e.Namespace)
	}
	if e.ExitStatus != 0 {
		parts = append(parts, fmt.Sprintf("exit status %d", e.ExitStatus))
	}
	if said := strings.TrimSpace(e.Stderr); len(said) > maxQuotedStderr {
		parts = append(parts, fmt.Sprintf("stderr %q and %d bytes more", said[:maxQuotedStderr], len(said)-maxQuotedStderr))
	} else if said != "" {
		parts = append(parts, fmt.Sprintf("stderr %q", said))
	}
	return strings.Join(parts, ", ")
}

// Error is a failure with its root cause.
type Error struct {
	Kind Kind `json:"kind"`
	// Summary says what went wrong.
	Summary  string   `json:"summary"`
	Evidence Evidence `json:"evidence,omitzero"`
	Remedy   string   `json:"remedy"`
	// Err is the error underneath, if there is one.
	Err error `json:"-"`
}

// New returns a failure with its kind's usual remedy.
func New(kind Kind, summary string) *Error {
	return &Error{Kind: kind, Summary: summary, Remedy: kind.Remedy()}
}

// Wrap is New with err's text as the summary.
func Wrap(kind Kind, err error) *Error {
	failure := New(kind, err.Error())
	failure.Err = err
	return failure
}

// WithRemedy replaces the remedy, and returns e.
func (e *Error) WithRemedy(remedy string) *Error {
	e.Remedy = remedy
	return e
}

// WithEvidence sets the evidence, and returns e.
func (e *Error) WithEvidence(evidence Evidence) *Error {
	e.Evidence = evidence
	return e
}

// Detail is the summary and the evidence.
func (e *Error) Detail() string {
	if evidence := e.Evidence.String(); evidence != "" {
		return e.Summary + " (" + evidence + ")"
	}
	return e.Summary
}

// Error reads "kind: summary (evidence); remedy".
func (e *Error) Error() string {
	return fmt.Sprintf("%s: %s; %s", e.Kind, e.Detail(), cmp.Or(e.Remedy, e.Kind.Remedy()))
}

// Unwrap returns the error underneath.
func (e *Error) Unwrap() error { return e.Err }

// Of returns the first *Error in err's tree, or makes one from err. It returns
// nil for nil.
func Of(err error) *Error {
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*Error](err); ok {
		return failure
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return Wrap(CommandTimeout, err)
	case errors.Is(err, fs.ErrPermission):
		return Wrap(PermissionDenied, err).WithRemedy("run as root")
	case isExhaustion(err):
		return Wrap(ResourceExhausted, err)
	default:
		return Wrap(Unknown, err)
	}
}

// isExhaustion reports whether descriptors, processes or memory ran out. EAGAIN
// means that only when a program is started.
func isExhaustion(err error) bool {
	if start, ok := errors.AsType[*fs.PathError](err); ok && start.Op == "fork/exec" && errors.Is(err, syscall.EAGAIN) {
		return true
	}
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// Is reports whether err's root cause is one of the kinds.
func Is(err error, kinds ...Kind) bool {
	return err != nil && slices.Contains(kinds, Of(err).Kind)
}
