package xtables

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// ErrTooLarge is in the error of a transaction that does not fit the netlink
// socket. That happens to iptables-nft in a user namespace, which may not
// enlarge the socket. Nothing was committed.
var ErrTooLarge = errors.New("the transaction is too large for netlink")

// pattern is what iptables prints for a cause. Its exit status tells little:
// 4 is the lock, a missing capability and any refusal by nf_tables.
type pattern struct {
	kind    cause.Kind
	summary string
	// remedy is empty where the kind's usual one fits.
	remedy  string
	phrases []string
}

// loadModule is a remedy, into which diagnose puts the module's name.
const loadModule = "load the missing kernel module"

// The first pattern that matches wins.
var patterns = []pattern{
	{cause.ResourceExhausted, "ran out of open files, processes or memory", "", []string{
		"Too many open files", "object file: Error 23", "object file: Error 24", "No file descriptors available",
		"Cannot fork", "can't fork", "fork: retry", "fork: Resource temporarily unavailable",
		"Cannot allocate memory", "Memory allocation problem", "Out of memory",
	}},
	{cause.BinaryBroken, "cannot run", "", []string{
		"error while loading shared libraries", "symbol lookup error", "Error relocating", "Error loading shared library",
	}},
	{cause.LockTimeout, "met a busy lock", "", []string{"holding the xtables lock", "Resource temporarily unavailable"}},
	{cause.PermissionDenied, "cannot open its lock file", "run as root, with that file's folder present and writable", []string{
		"can't open lock file",
	}},
	{cause.PermissionDenied, "needs CAP_NET_ADMIN and CAP_NET_RAW", "run as root, with those capabilities", []string{
		"Permission denied", "Operation not permitted",
	}},
	{cause.KernelUnsupported, "needs something that the kernel lacks", loadModule, []string{
		"missing kernel module", "do you need to insmod", "unable to initialize table", "Address family not supported",
		"Protocol not supported", "generation id: Invalid argument",
		"TABLE_ADD failed (Operation not supported)", "CHAIN_ADD failed (No such file or directory)",
	}},
	// iptables says the same whether the kernel's half of an extension is missing or its own.
	{cause.KernelUnsupported, "cannot load an extension", loadModule + ", or reinstall iptables' extension libraries", []string{
		"Couldn't load match", `unknown option "--set-xmark"`, `unknown option "--to-destination"`,
	}},
	{cause.TableIncompatible, "cannot read the table", "", []string{"is incompatible"}},
	{cause.TableIncompatible, "found one of its built-in chains defined otherwise",
		"move the native nftables chain of that name out of iptables' table", []string{
			"CHAIN_ADD failed (Operation not supported)", "CHAIN_UPDATE failed (Operation not supported)",
		}},
}

const killedStatus = 128 + int(unix.SIGKILL)

// classify names the cause of a failed command, from its output alone.
// startErr is why it could not start, if it could not.
func classify(name string, result Result, startErr error) *cause.Error {
	if startErr != nil {
		return cannotStart(name, startErr)
	}
	// modprobe's "Operation not permitted" is about the kernel, and not about the caller.
	stderr := regexp.MustCompile(`(?m)^modprobe: .*`).ReplaceAllString(string(result.Stderr), "")
	found := slices.IndexFunc(patterns, func(p pattern) bool {
		return slices.ContainsFunc(p.phrases, func(phrase string) bool { return strings.Contains(stderr, phrase) })
	})
	switch {
	case result.Status == killedStatus:
		return cause.New(cause.ResourceExhausted, name+" was killed, as it is when memory runs out")
	case result.Status >= 126 && (found < 0 || patterns[found].kind != cause.ResourceExhausted):
		// A shell's or the loader's "Permission denied" is not about a capability.
		return cause.New(cause.BinaryBroken, name+" cannot run")
	case strings.Contains(stderr, "Message too long"):
		return cause.Wrap(cause.Unknown, fmt.Errorf("%s failed: %w", name, ErrTooLarge))
	case found >= 0:
		p := patterns[found]
		return cause.New(p.kind, name+" "+p.summary).WithRemedy(cmp.Or(p.remedy, p.kind.Remedy()))
	case result.Status == 111:
		return cause.New(cause.PermissionDenied, name+" refuses to run under a setuid program").
			WithRemedy("start the caller as root")
	}
	return cause.New(cause.Unknown, name+" failed")
}

// cannotStart knows a shortage by its text, which is all that iptables.New keeps of an error.
func cannotStart(name string, err error) *cause.Error {
	if failure, ok := errors.AsType[*cause.Error](err); ok {
		return failure
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		err = errno // the path is in the evidence
	}
	kind := cause.BinaryBroken
	for _, shortage := range []error{unix.EAGAIN, unix.EMFILE, unix.ENFILE, unix.ENOMEM} {
		if strings.HasSuffix(err.Error(), shortage.Error()) {
			kind = cause.ResourceExhausted
		}
	}
	return cause.Wrap(kind, fmt.Errorf("%s cannot start: %w", name, err))
}

// isShortage reports whether descriptors, processes or memory ran out, which says nothing against a binary.
func isShortage(failure *cause.Error) bool {
	return failure != nil && failure.Kind == cause.ResourceExhausted
}
