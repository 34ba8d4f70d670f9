package loopback

import (
	"fmt"
	"net"
	"runtime"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// installedPolicy is an xfrm policy as the kernel describes it.
type installedPolicy struct {
	*nl.XfrmUserpolicyInfo
	attributes netfilter.Attributes
}

// ask reads one policy or dumps all. The library's own calls fail on 386, where the struct has no padding at its end.
func ask(flags int, id nl.XfrmUserpolicyId) (found []installedPolicy, err error) {
	const padding = 4
	size := nl.SizeofXfrmUserpolicyInfo
	if runtime.GOARCH == "386" {
		size -= padding
	}
	request := nl.NewNetlinkRequest(nl.XFRM_MSG_GETPOLICY, flags)
	request.AddData(&id)
	answers, err := request.Execute(unix.NETLINK_XFRM, nl.XFRM_MSG_NEWPOLICY)
	for _, answer := range answers {
		info := nl.DeserializeXfrmUserpolicyInfo(slices.Concat(answer, make([]byte, padding)))
		found = append(found, installedPolicy{info, answer[size:]})
	}
	return found, err
}

func idOf(policy *netlink.XfrmPolicy) nl.XfrmUserpolicyId {
	sourceBits, _ := policy.Src.Mask.Size()
	destBits, _ := policy.Dst.Mask.Size()
	selector := nl.XfrmSelector{Family: unix.AF_INET, PrefixlenS: uint8(sourceBits), PrefixlenD: uint8(destBits)}
	selector.Saddr.FromIP(policy.Src.IP)
	selector.Daddr.FromIP(policy.Dst.IP)
	return nl.XfrmUserpolicyId{Sel: selector, Dir: uint8(policy.Dir)}
}

func (p installedPolicy) admitsCleartext() bool {
	for template := range slices.Chunk(p.attributes.Get(nl.XFRMA_TMPL), nl.SizeofXfrmUserTmpl) {
		if nl.DeserializeXfrmUserTmpl(template).Optional == 0 {
			return false
		}
	}
	return p.Action == uint8(netlink.XFRM_POLICY_ALLOW)
}

func (p installedPolicy) overlapsLocalnet() bool {
	overlaps := func(address nl.XfrmAddress, bits uint8) bool {
		subnet := net.IPNet{IP: address[:net.IPv4len], Mask: net.CIDRMask(int(bits), 32)}
		return subnet.Contains(localnet.IP) || subnet.IP.IsLoopback()
	}
	return p.Sel.Family == unix.AF_INET && (overlaps(p.Sel.Saddr, p.Sel.PrefixlenS) || overlaps(p.Sel.Daddr, p.Sel.PrefixlenD))
}

func (p installedPolicy) overrides() error {
	reason := fmt.Sprintf("the policy with index %d (%s) lets that traffic in", p.Index, netlink.Dir(p.Dir))
	return cannotProtect(reason, "leave 127.0.0.0/8 out of that policy, or give it a priority above 0")
}
