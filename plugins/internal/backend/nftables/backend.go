// Package nftables keeps host ports in stock portmap's nftables table, over
// netlink, with no program. It is the only package that writes rules that way.
package nftables

import (
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Backend is the native nftables store.
type Backend struct {
	Conn *netfilter.Conn
	// Program is needed only to write conditions, which are text in nft's language.
	Program Program
}

// Store implements hostport.Backend.
func (Backend) Store() hostport.Store { return hostport.Nftables }

func (b Backend) table(family xtables.Family, name string) netfilter.NFT {
	return netfilter.NFT{Conn: b.Conn, Family: family, Name: name}
}
