package xtables

import (
	"errors"
	"io/fs"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func TestEachKnownMessageHasItsCause(t *testing.T) {
	for _, row := range []struct {
		want   cause.Kind
		status int
		stderr string
	}{
		{cause.LockTimeout, 4, "Another app is currently holding the xtables lock. Perhaps you want to use the -w option?"},
		{cause.LockTimeout, 4, "Another app is currently holding the xtables lock. Stopped waiting after 5s."},
		{cause.LockTimeout, 4, "iptables: Resource temporarily unavailable."},
		{cause.KernelUnsupported, 4, "Warning: Extension DNAT revision 0 not supported, missing kernel module?\nRULE_APPEND failed (No such file or directory)"},
		{cause.KernelUnsupported, 2, "iptables v1.8.7 (legacy): Couldn't load match `comment':No such file or directory"},
		{cause.KernelUnsupported, 2, `iptables v1.8.9 (nf_tables): unknown option "--set-xmark"`},
		{cause.KernelUnsupported, 3, "can't initialize ip6tables table `nat': Table does not exist (do you need to insmod?)"},
		{cause.KernelUnsupported, 3, "can't initialize ip6tables table `nat': Address family not supported by protocol"},
		{cause.KernelUnsupported, 1, "iptables: Failed to initialize nft: Protocol not supported"},
		{cause.KernelUnsupported, 2, "iptables-restore: unable to initialize table 'nat'"},
		{cause.PermissionDenied, 4, "Could not fetch rule set generation id: Permission denied (you must be root)"},
		{cause.PermissionDenied, 3, "can't initialize iptables table `nat': Permission denied (you must be root)\nPerhaps iptables or your kernel needs to be upgraded."},
		{cause.PermissionDenied, 4, "Fatal: can't open lock file /run/xtables.lock: Read-only file system"},
		{cause.PermissionDenied, 111, ""},
		{cause.TableIncompatible, 1, "iptables v1.8.7 (nf_tables): table `nat' is incompatible, use 'nft' tool."},
		{cause.TableIncompatible, 1, "iptables v1.8.9 (nf_tables): chain `CNI-DN-1' in table `nat' is incompatible, use 'nft' tool."},
		{cause.TableIncompatible, 4, "line 3: CHAIN_ADD failed (Operation not supported): chain PREROUTING"},
		{cause.KernelUnsupported, 4, "line 3: CHAIN_ADD failed (No such file or directory): chain PREROUTING"},
		{cause.BinaryBroken, 127, "iptables: error while loading shared libraries: libxtables.so.12: cannot open shared object file: Permission denied"},
		{cause.BinaryBroken, 126, "/usr/sbin/iptables: 3: exec: /usr/sbin/real: Permission denied"},
		{cause.BinaryBroken, 1, "Error relocating /sbin/iptables: xtables_fini: symbol not found"},
		{cause.BinaryBroken, 139, ""},
		// What is absent is no fault of the node's, and exit status 4 is not always the lock.
		{cause.Unknown, 1, "iptables: No chain/target/match by that name."},
		{cause.Unknown, 2, "iptables v1.8.9 (nf_tables): Chain 'KUBE-MARK-MASQ' does not exist"},
		{cause.Unknown, 4, "iptables v1.8.9 (nf_tables):  CHAIN_DEL failed (Device or resource busy): chain CNI-DN-1"},
	} {
		if got := classify("iptables", Result{Status: row.status, Stderr: []byte(row.stderr)}, nil); got.Kind != row.want {
			t.Errorf("exit %d, %q: got %v, want %s", row.status, row.stderr, got, row.want)
		}
	}
}

func TestATransactionThatNetlinkRefusesCanBeToldApart(t *testing.T) {
	if err := classify("iptables-restore", Result{Status: 1, Stderr: []byte("sendmsg() failed: Message too long")}, nil); !errors.Is(err, ErrTooLarge) {
		t.Errorf("got %v", err)
	}
}

func TestOnlyAShortageExcusesAProgramThatCannotStart(t *testing.T) {
	for err, want := range map[error]cause.Kind{
		&fs.PathError{Op: "fork/exec", Path: "/sbin/iptables", Err: unix.EAGAIN}: cause.ResourceExhausted,
		&fs.PathError{Op: "fork/exec", Path: "/sbin/iptables", Err: unix.EACCES}: cause.BinaryBroken,
		errors.New("could not get iptables version: pipe2: too many open files"): cause.ResourceExhausted,
		errors.New("could not get iptables version: exit status 127"):            cause.BinaryBroken,
		cause.New(cause.PermissionDenied, "entering host needs CAP_SYS_ADMIN"):   cause.PermissionDenied,
	} {
		if got := cannotStart("iptables", err); got.Kind != want {
			t.Errorf("%v: got %v, want %s", err, got, want)
		}
	}
}
