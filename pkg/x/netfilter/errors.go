package netfilter

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

var (
	errNoNfnetlink = errors.New("the kernel has no nfnetlink")
	errNoNftables  = errors.New("the kernel has no nf_tables")
)

// Refused reports whether netfilter answered a request with one of the errors.
// A system call that fails with the same number, as under a seccomp filter,
// says nothing about the rules.
func Refused(err error, errnos ...unix.Errno) bool {
	reply, ok := errors.AsType[*netlink.OpError](err)
	return ok && slices.ContainsFunc(errnos, func(errno unix.Errno) bool {
		return reply.Err == errno //nolint:errorlint // a system call's error is wrapped, and a reply's is not
	})
}

// Absent reports whether a read failed because the kernel has no such object,
// no such family or no nf_tables. Any other failure may hide rules.
func Absent(err error) bool {
	return Refused(err, unix.ENOENT, unix.EAFNOSUPPORT) || errors.Is(err, errNoNftables)
}

// LacksSubsystem judges the failure of a request without attributes, which
// nfnetlink calls invalid only if it has nobody to hand it to.
func LacksSubsystem(err error) bool {
	return Refused(err, unix.EINVAL) || errors.Is(err, errNoNfnetlink)
}

func dialError(err error) error {
	if !errors.Is(err, unix.EPROTONOSUPPORT) && !errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("opening a netfilter socket: %w", err)
	}
	// The kernel's own end of each protocol is in this list.
	sockets, listErr := os.ReadFile("/proc/net/netlink")
	if listErr == nil && !slices.ContainsFunc(strings.Split(string(sockets), "\n"), func(line string) bool {
		fields := strings.Fields(line)
		return len(fields) > 1 && fields[1] == strconv.Itoa(unix.NETLINK_NETFILTER)
	}) {
		return errNoNfnetlink
	}
	return cause.Wrap(cause.KernelUnsupported, fmt.Errorf("this process cannot open a netfilter socket, and so cannot see nf_tables: %w", err)).
		WithRemedy("allow AF_NETLINK in its seccomp profile, or in its unit's RestrictAddressFamilies")
}

// classify gives a cause to the refusals that any call into netfilter can meet.
func classify(err error) error {
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
		return cause.Wrap(cause.PermissionDenied, fmt.Errorf("netfilter needs CAP_NET_ADMIN: %w", err))
	}
	return err
}
