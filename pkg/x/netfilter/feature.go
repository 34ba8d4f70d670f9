package netfilter

import (
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Extension is an xtables match or target.
type Extension struct {
	Name   string
	Target bool
}

// CheckNftables returns nil if the kernel has nf_tables and this process may use it.
func CheckNftables(conn *Conn) error {
	_, err := conn.Generation()
	if Absent(err) {
		return cause.New(cause.KernelUnsupported, "the kernel has no nf_tables").WithRemedy("load the nf_tables module")
	}
	return err
}

// LegacyLacks reports whether the kernel is known to lack an extension for iptables-legacy.
func LegacyLacks(family Family, extension Extension) bool {
	option := uintptr(66) // IPT_SO_GET_REVISION_MATCH
	if family == IPv6 {
		option = 68
	}
	if extension.Target {
		option++
	}
	question := make([]byte, 30) // struct xt_get_revision
	copy(question[:28], extension.Name)
	// EPROTONOSUPPORT means that it exists in other revisions, and ENOPROTOOPT
	// that ip_tables, which iptables would load, is not loaded yet.
	return errors.Is(legacyOption(family, option, question), unix.ENOENT)
}

// NFTLacks reports whether the kernel is known to lack an extension for iptables-nft.
func NFTLacks(conn *Conn, family Family, extension Extension) bool {
	const compatGet = 0 // NFNL_MSG_COMPAT_GET
	var target uint32
	if extension.Target {
		target = 1
	}
	_, err := conn.Get(Message{
		Subsystem: unix.NFNL_SUBSYS_NFT_COMPAT, Type: compatGet, Family: family,
		Attributes: []netlink.Attribute{Text(unix.NFTA_COMPAT_NAME, extension.Name), Uint32(unix.NFTA_COMPAT_REV, 0), Uint32(unix.NFTA_COMPAT_TYPE, target)},
	})
	return Absent(err) && !errors.Is(err, unix.EPROTONOSUPPORT) // it exists in other revisions
}
