// Package services keeps host ports off the addresses of Kubernetes Services.
//
// Some proxies bind those to a dummy interface, which makes them local, and no rule can ask which interface has an
// address. So both back ends keep a chain of addresses ahead of the pods' rules: ACCEPT ends the search for a host
// port, and RETURN goes on with it.
package services

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// The interfaces of kube-proxy in IPVS mode and of kube-router, which get every Service's address.
const (
	KubeProxyLink  = "kube-ipvs0"
	kubeRouterLink = "kube-dummy-if"
)

// Links are the interfaces that hold Services' addresses. The last two, NodeLocal DNSCache's and PureLB's, hold a few.
var Links = []string{KubeProxyLink, kubeRouterLink, "nodelocaldns", "kube-lb0"}

// Addresses are the node's in one family. The zero value is a node that binds no Service.
type Addresses struct {
	own []netip.Prefix
	// services leaves out an external IP that another interface has too.
	services []netip.Addr
	// ownOnly keeps host ports to the subnets of the node's own addresses, so that a new Service is safe at once.
	ownOnly bool
}

// Observe reads the node's addresses if it has any of the links.
func Observe(family netfilter.Family, links []string) (a Addresses, err error) {
	isServiceLink := map[int]bool{}
	for _, name := range links {
		if _, err := os.Stat("/proc/sys/net/ipv4/conf/" + name); err != nil {
			continue // cheaper than asking for the link
		}
		link, err := netlink.LinkByName(name)
		if err != nil {
			return a, fmt.Errorf("looking for Service addresses on %s: %w", name, err)
		}
		isServiceLink[link.Attrs().Index] = true
		a.ownOnly = a.ownOnly || name == KubeProxyLink || name == kubeRouterLink
	}
	if len(isServiceLink) == 0 {
		return a, nil
	}

	list, err := listAddresses(family)
	isOwn := map[netip.Addr]bool{}
	for _, item := range list {
		address, _ := netip.AddrFromSlice(item.IP)
		address = address.Unmap()
		bits, _ := item.Mask.Size()
		switch {
		case !isServiceLink[item.LinkIndex]:
			a.own = append(a.own, netip.PrefixFrom(address, bits))
			isOwn[address] = true
		case address.Is4() || !address.IsLinkLocalUnicast():
			a.services = append(a.services, address)
		}
	}
	a.services = slices.DeleteFunc(a.services, func(service netip.Addr) bool { return isOwn[service] })
	return a, err
}

// listAddresses tries again after an interruption, which may hide an address. A proxy adds thousands in a row.
func listAddresses(family netfilter.Family) (list []netlink.Addr, err error) {
	const tries = 5
	for range tries {
		list, err = netlink.AddrList(nil, int(family))
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return list, err
		}
	}
	return list, nil
}

// Rules returns the chain. Each rule has a target and perhaps a destination.
func (a Addresses) Rules() (rules []netfilter.Rule) {
	add := func(dest netip.Prefix, target string) {
		rules = append(rules, netfilter.Rule{Match: netfilter.Match{Dest: dest}, Target: target})
	}
	var subnets []netip.Prefix
	for _, own := range a.own {
		subnets = append(subnets, own.Masked())
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	subnets = slices.Compact(subnets)

	for _, service := range a.services {
		inSubnet := slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(service) })
		if inSubnet || !a.ownOnly {
			add(netip.PrefixFrom(service, service.BitLen()), netfilter.Accept)
		}
	}
	if a.ownOnly {
		for _, subnet := range subnets {
			add(subnet, netfilter.Return)
		}
		add(netip.Prefix{}, netfilter.Accept)
	}
	return rules
}

// AreMetBy reports whether a chain's rules treat each address as it should be. They need not be those of Rules.
func (a Addresses) AreMetBy(rules []netfilter.Rule) bool {
	if !a.ownOnly && len(a.services) == 0 {
		return len(rules) == 0
	}
	keepsOut := func(address netip.Addr) bool {
		for _, rule := range rules {
			if !rule.Dest.IsValid() || rule.Dest.Contains(address) {
				return rule.Target == netfilter.Accept
			}
		}
		return false
	}
	return keepsOut(netip.Addr{}) == a.ownOnly &&
		!slices.ContainsFunc(a.own, func(own netip.Prefix) bool { return keepsOut(own.Addr()) }) &&
		!slices.ContainsFunc(a.services, func(service netip.Addr) bool { return !keepsOut(service) })
}
