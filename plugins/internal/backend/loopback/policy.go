package loopback

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

var (
	localnet = &net.IPNet{IP: net.IP{127, 0, 0, 0}, Mask: net.CIDRMask(8, 32)}
	anywhere = &net.IPNet{IP: net.IP{0, 0, 0, 0}, Mask: net.CIDRMask(0, 32)}
)

// policies block packets to and from 127.0.0.0/8, whether they are for the node or, after DNAT, for a pod.
// Their priority of 0 is the highest.
var policies = []*netlink.XfrmPolicy{
	block(netlink.XFRM_DIR_IN, anywhere, localnet),
	block(netlink.XFRM_DIR_IN, localnet, anywhere),
	block(netlink.XFRM_DIR_FWD, anywhere, localnet),
	block(netlink.XFRM_DIR_FWD, localnet, anywhere),
}

func block(direction netlink.Dir, source, dest *net.IPNet) *netlink.XfrmPolicy {
	return &netlink.XfrmPolicy{Dir: direction, Src: source, Dst: dest, Action: netlink.XFRM_POLICY_BLOCK}
}

func hasPolicies() (complete bool, err error) {
	complete = true
	for _, policy := range policies {
		found, err := has(policy)
		if err != nil {
			return false, err
		}
		complete = complete && found
	}
	return complete, nil
}

func has(policy *netlink.XfrmPolicy) (bool, error) {
	found, err := ask(unix.NLM_F_ACK, idOf(policy))
	switch {
	case errors.Is(err, unix.ENOENT):
		return false, nil
	case err != nil || len(found) == 0:
		return false, classify(err)
	case found[0].Action != uint8(policy.Action):
		return false, found[0].overrides()
	}
	return true, nil
}

func addPolicies() error {
	for _, policy := range policies {
		if err := netlink.XfrmPolicyAdd(policy); err != nil && !errors.Is(err, unix.EEXIST) {
			return classify(err)
		}
	}
	_, err := hasPolicies() // one that existed may be somebody else's
	return err
}

func deletePolicies() error {
	for _, policy := range policies {
		if found, _ := has(policy); found {
			if err := netlink.XfrmPolicyDel(policy); err != nil {
				return classify(err)
			}
		}
	}
	return nil
}

// checkExemptions returns an error if the policies would cut the node off from itself. Each interface with an address
// in 127.0.0.0/8 carries the node's own traffic: lo, and perhaps a VRF.
func checkExemptions() error {
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return err
	}
	for _, address := range addresses {
		if !address.IP.IsLoopback() {
			continue
		}
		link, err := netlink.LinkByIndex(address.LinkIndex)
		if err != nil {
			return err
		}
		if name := link.Attrs().Name; !isOn(name, disablePolicy) {
			return cannotProtect("they would block the node's own traffic on "+name, "set disable_policy to 1 on "+name)
		}
	}
	return nil
}

// checkPrecedence returns an error if another policy would let the packets in first. Of two with the same priority the
// older wins, so none that comes later can.
func checkPrecedence() error {
	others, err := ask(unix.NLM_F_DUMP, nl.XfrmUserpolicyId{})
	if err != nil {
		return classify(err)
	}
	for _, other := range others {
		incoming := netlink.Dir(other.Dir) == netlink.XFRM_DIR_IN || netlink.Dir(other.Dir) == netlink.XFRM_DIR_FWD
		competes := incoming && other.Priority == 0 && other.attributes.NumberOf(nl.XFRMA_IF_ID) == 0
		if competes && other.admitsCleartext() && other.overlapsLocalnet() {
			return other.overrides()
		}
	}
	return nil
}

func classify(err error) error {
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT):
		return netfilter.MissingModule("xfrm_user", "the policies that protect 127.0.0.0/8")
	case errors.Is(err, unix.EOPNOTSUPP):
		return cannotProtect("this 64-bit kernel takes none from a 32-bit program", "install the 64-bit build")
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return cause.Wrap(cause.PermissionDenied, fmt.Errorf("xfrm policies need CAP_NET_ADMIN: %w", err))
	}
	return fmt.Errorf("xfrm policies: %w", err)
}
