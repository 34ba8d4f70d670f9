package nftables

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// In IPVS mode kube-proxy binds every Service's address to ipvsLink, which makes
// it local. Its ACCEPT keeps that traffic from later iptables rules, but not from
// a table of its own, and no nftables match tells which interface has an address.
// So ipvsChain lets through only the subnets of the node's other interfaces, less
// the Services within them. A Service that is made later is then safe at once.
//
// The jump to it heads hostip_hostports, which every packet meets first and
// which stock never refills.
const (
	ipvsLink  = "kube-ipvs0"
	ipvsChain = "ipvs_services"
)

// ipvsFilter is the state of ipvsChain.
type ipvsFilter struct {
	// addresses is nil on a node without IPVS.
	addresses *nodeAddresses
	exists    bool
	// jumps are the handles of the jumps to it.
	jumps                []uint64
	jumpsFirst, outdated bool
}

type nodeAddresses struct {
	own []netip.Prefix
	// services leaves out an external IP that another interface has too.
	services []netip.Addr
}

func (r *ruleset) readIPVSFilter() (f ipvsFilter, err error) {
	for i, rule := range r.rules[hostIPChain] {
		if rule.Comment() == "" && rule.Decode().Target == ipvsChain {
			f.jumps, f.jumpsFirst = append(f.jumps, rule.Handle), f.jumpsFirst || i == 0
		}
	}
	if f.jumps != nil {
		if err := r.load(ipvsChain); err != nil {
			return f, err
		}
	}
	var rules []netfilter.Rule
	for _, rule := range r.rules[ipvsChain] {
		rules = append(rules, rule.Decode())
	}
	if f.addresses, err = addressesUnderIPVS(r.table.Family); err != nil {
		return f, fmt.Errorf("looking for Service addresses on %s: %w", ipvsLink, err)
	}
	if f.addresses == nil {
		f.exists, f.outdated = rules != nil, rules != nil
		return f, nil
	}
	keptOut := func(address netip.Addr) bool {
		i := slices.IndexFunc(rules, func(rule netfilter.Rule) bool { return !rule.Dest.IsValid() || rule.Dest.Contains(address) })
		return i >= 0 && rules[i].Target == netfilter.Accept
	}
	f.outdated = rules == nil || !f.jumpsFirst ||
		slices.ContainsFunc(f.addresses.own, func(own netip.Prefix) bool { return keptOut(own.Addr()) }) ||
		slices.ContainsFunc(f.addresses.services, func(service netip.Addr) bool { return !keptOut(service) })
	f.exists, err = r.table.Has(ipvsChain)
	return f, err
}

func addressesUnderIPVS(family netfilter.Family) (*nodeAddresses, error) {
	if !hostport.LinkExists(ipvsLink) {
		return nil, nil
	}
	link, err := netlink.LinkByName(ipvsLink)
	if err != nil {
		if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
			return nil, nil
		}
		return nil, err
	}
	// An interrupted list may lack an address, and kube-proxy adds thousands in a row.
	const tries = 5
	var list []netlink.Addr
	for range tries {
		if list, err = netlink.AddrList(nil, int(family)); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	var a nodeAddresses
	isOwn := map[netip.Addr]bool{}
	for _, item := range list {
		address, _ := netip.AddrFromSlice(item.IP)
		if address = address.Unmap(); item.LinkIndex == link.Attrs().Index {
			a.services = append(a.services, address)
		} else {
			bits, _ := item.Mask.Size()
			a.own, isOwn[address] = append(a.own, netip.PrefixFrom(address, bits)), true
		}
	}
	a.services = slices.DeleteFunc(a.services, func(service netip.Addr) bool { return isOwn[service] })
	return &a, nil
}

// renew must come after the pods' rules, so that its jump ends up ahead of them.
func (f ipvsFilter) renew(t *Transaction) {
	switch {
	case !f.outdated:
		return
	case f.exists:
		t.FlushChain(ipvsChain)
	default:
		t.addChain(chain{name: ipvsChain})
	}
	if f.addresses == nil {
		return
	}
	var subnets []netip.Prefix
	for _, own := range f.addresses.own {
		subnets = append(subnets, own.Masked())
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	subnets = slices.Compact(subnets)
	for _, service := range f.addresses.services {
		if slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(service) }) {
			t.appendRule(ipvsChain, rule{clauses: []clause{destIn(netip.PrefixFrom(service, service.BitLen())), accept()}})
		}
	}
	for _, subnet := range subnets {
		t.appendRule(ipvsChain, rule{clauses: []clause{destIn(subnet), returnToCaller()}})
	}
	t.appendRule(ipvsChain, rule{clauses: []clause{destIsLocal(), accept()}})
	if !f.jumpsFirst {
		t.insertRule(hostIPChain, rule{clauses: []clause{jump(ipvsChain)}})
	}
}
