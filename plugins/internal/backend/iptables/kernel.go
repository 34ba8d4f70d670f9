package iptables

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

var (
	// Every port needs these.
	portExtensions = []netfilter.Extension{
		{Name: "comment", Module: "xt_comment"},
		{Name: "addrtype", Module: "xt_addrtype"},
		{Name: "multiport", Module: "xt_multiport"},
		{Name: netfilter.DNAT, Module: "xt_nat", Target: true},
	}
	// Since 1.8.8, iptables-nft matches ports and marks without extensions.
	legacyPortMatch = netfilter.Extension{Name: "tcp", Module: "xt_tcpudp"}
	snatExtensions  = []netfilter.Extension{
		{Name: "conntrack", Module: "xt_conntrack"},
		{Name: netfilter.Mark, Module: "xt_mark", Target: true},
		{Name: netfilter.Masquerade, Module: "xt_MASQUERADE", Target: true},
	}
)

// KernelSupport returns an error if the kernel is known to lack something that
// every ADD needs. It is quick enough to ask before each.
func (b Backend) KernelSupport(family xtables.Family) error {
	return b.checkExtensions(family, portExtensions)
}

// Validate returns an error if the kernel would refuse the rules of an ADD with
// the options. It may load modules, and changes no table.
func (b Backend) Validate(ctx context.Context, family xtables.Family, options hostport.Options) error {
	if err := b.checkNATTable(ctx, family); err != nil {
		return err
	}
	extensions := slices.Clone(portExtensions)
	if b.Mode == xtables.Legacy {
		extensions = append(extensions, legacyPortMatch)
	}
	if marksItself(options) {
		extensions = append(extensions, snatExtensions...)
	}
	return b.checkExtensions(family, extensions)
}

func (b Backend) checkNATTable(ctx context.Context, family xtables.Family) error {
	if b.Mode == xtables.NFT {
		return nftables.Backend{Conn: b.Conn}.ValidateNATChain(family)
	}
	if netfilter.CheckLegacyLoaded(family) != nil {
		// To print a match's help, iptables loads its module and names no table.
		help := xtables.Invocation{Args: []string{"-m", "comment", "--help"}}
		if _, err := b.Finder.Run(ctx, b.Mode, family, help); ctx.Err() != nil {
			return err
		}
		if err := netfilter.CheckLegacyLoaded(family); err != nil {
			return err
		}
	}
	return netfilter.CheckLegacyTable(family, natTable)
}

func (b Backend) checkExtensions(family xtables.Family, extensions []netfilter.Extension) (err error) {
	for _, extension := range extensions {
		if b.Mode == xtables.Legacy {
			err = netfilter.CheckLegacyExtension(family, extension)
		} else if err = netfilter.CheckNftables(b.Conn); err == nil {
			err = netfilter.CheckNFTExtension(b.Conn, family, extension)
		}
		if err != nil {
			break
		}
	}
	return err
}
