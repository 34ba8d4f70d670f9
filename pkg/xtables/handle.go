package xtables

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-iptables/iptables"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

// WithIPTables calls use with a go-iptables handle on the binary that [Finder.Run]
// would choose, in that binary's mount namespace. At ctx's deadline (a minute
// if it has none) a command that is still running is killed, with its children.
//
// The handle is valid only until use returns, and only on its goroutine, which
// sees that namespace's files. After a passing fault use is called again, so it must
// be safe to repeat, as AppendUnique and DeleteIfExists are. Its commands
// inherit this process's environment.
//
// The error is a [*cause.Error] that wraps use's own.
func (f *Finder) WithIPTables(ctx context.Context, mode Mode, family Family, use func(*iptables.IPTables) error) error {
	protocol := iptables.ProtocolIPv4
	if family == IPv6 {
		protocol = iptables.ProtocolIPv6
	}
	try := func(ctx context.Context, c *candidate, _ Invocation) (Result, *cause.Error) {
		began := time.Now()
		err := proc.Supervise(ctx, c.Namespace, func() error {
			handle, err := iptables.New(iptables.Path(c.Path), iptables.IPFamily(protocol), iptables.Timeout(secondsLeft(ctx)))
			if err != nil {
				return cannotStart(c.name(Plain), err)
			}
			return use(handle)
		})
		if err != nil && ctx.Err() != nil {
			return Result{}, c.killed(ctx, Plain, began)
		}
		return c.diagnoseHandle(err)
	}
	_, err := f.do(ctx, mode, family, Invocation{}, try)
	return err
}

func (c *candidate) diagnoseHandle(err error) (Result, *cause.Error) {
	if exit, ok := errors.AsType[*iptables.Error](err); ok {
		_, stderr, _ := strings.Cut(exit.Error(), fmt.Sprintf(": exit status %d: ", exit.ExitStatus()))
		result := Result{Stderr: []byte(stderr), Status: proc.Status(exit.Sys().(syscall.WaitStatus))}
		failure := c.diagnose(Plain, result, nil)
		failure.Err = err
		return result, failure
	}
	if start, ok := errors.AsType[*fs.PathError](err); ok && start.Path == c.Path {
		err = cannotStart(c.name(Plain), start)
	}
	return Result{}, cause.Of(err)
}
