package netfilter

import (
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Extension is an xtables match or target, and the kernel module that has it.
type Extension struct {
	Name, Module string
	Target       bool
}

func (e Extension) missing() error {
	kind := " match"
	if e.Target {
		kind = " target"
	}
	return MissingModule(e.Module, "the "+e.Name+kind)
}

// MissingModule is the error for a feature whose kernel module cannot be loaded.
func MissingModule(module, feature string) error {
	return cause.New(cause.KernelUnsupported, fmt.Sprintf("the kernel lacks module %s, for %s", module, feature)).WithRemedy(loadRemedy(module))
}

func modulesDisabled() bool {
	value, _ := sysctl.Sysctl("kernel/modules_disabled")
	return value == "1"
}

func loadRemedy(module string) string {
	if modulesDisabled() {
		return fmt.Sprintf("kernel.modules_disabled is 1, so list %s in /etc/modules-load.d and reboot", module)
	}
	return fmt.Sprintf("run `modprobe %s` on the host", module)
}

// CheckNftables returns nil if the kernel has nf_tables and this process may use it.
func CheckNftables(conn *Conn) error { return conn.require(unix.NFNL_SUBSYS_NFTABLES) }

// CheckNFTExtension returns an error if the kernel is known to lack an extension for iptables-nft.
func CheckNFTExtension(conn *Conn, family Family, extension Extension) error {
	const compatGet = 0 // NFNL_MSG_COMPAT_GET
	var target uint32
	if extension.Target {
		target = 1
	}
	_, err := conn.Get(Message{
		Subsystem: unix.NFNL_SUBSYS_NFT_COMPAT, Type: compatGet, Family: family,
		Attributes: []netlink.Attribute{Text(unix.NFTA_COMPAT_NAME, extension.Name), Uint32(unix.NFTA_COMPAT_REV, 0), Uint32(unix.NFTA_COMPAT_TYPE, target)},
	})
	switch {
	case Refused(err, unix.EINVAL):
		return MissingModule("nft_compat", "the extensions of iptables-nft")
	case Refused(err, unix.ENOENT): // EPROTONOSUPPORT means that it exists in other revisions
		return extension.missing()
	}
	return nil
}

// askLegacy fails with ENOENT if there is no such extension, and with
// ENOPROTOOPT if ip_tables is not loaded.
func askLegacy(family Family, extension Extension) error {
	option := uintptr(66) // IPT_SO_GET_REVISION_MATCH
	if family == IPv6 {
		option = 68
	}
	if extension.Target {
		option++
	}
	question := make([]byte, 30) // struct xt_get_revision
	copy(question[:28], extension.Name)
	return legacyOption(family, option, question)
}

// CheckLegacyExtension returns an error if the kernel is known to lack an extension for iptables-legacy.
func CheckLegacyExtension(family Family, extension Extension) error {
	switch err := askLegacy(family, extension); {
	case errors.Is(err, unix.ENOENT):
		return extension.missing()
	case errors.Is(err, unix.ENOPROTOOPT) && modulesDisabled(): // else iptables will load it
		return CheckLegacyLoaded(family)
	}
	return nil
}

// CheckLegacyLoaded returns an error if the module behind iptables-legacy is
// not loaded. The program loads it, and the kernel never does.
func CheckLegacyLoaded(family Family) error {
	if errors.Is(askLegacy(family, Extension{Name: "standard", Target: true}), unix.ENOPROTOOPT) {
		return MissingModule(family.Keyword()+"_tables", family.Command()+"-legacy")
	}
	return nil
}

// CheckLegacyTable returns an error if the kernel is known to be unable to make a table.
func CheckLegacyTable(family Family, name string) error {
	if names, _ := LegacyTables(family); slices.Contains(names, name) {
		return nil
	}
	// Asking for a table creates it, so ask in a network namespace that ends with the thread.
	answer := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread never ends, and /proc/net shows its namespace.
			defer runtime.UnlockOSThread()
			answer <- CheckLegacyTable(family, name)
			return
		}
		if unix.Unshare(unix.CLONE_NEWNET) == nil {
			if _, err := legacyHeader(family, name); errors.Is(err, unix.ENOENT) {
				answer <- MissingModule(family.Keyword()+"table_"+name, "the legacy "+name+" table")
			}
		}
		close(answer)
	}()
	return <-answer
}
