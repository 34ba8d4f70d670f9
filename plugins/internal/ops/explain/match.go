package explain

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// packet is what is known of one, for ruling out rules that cannot have matched it.
type packet struct {
	protocol hostport.Protocol
	// source is zero for a client that is only imagined.
	source netip.Addr
	// dest is zero for a pod that is only imagined.
	dest netip.AddrPort
	// in are the interfaces by which it may have come; nil for any.
	in     []string
	out    string
	states netfilter.States
}

// mayMatch gives the benefit of the doubt to any match that is not understood.
func (p packet) mayMatch(m netfilter.Match) bool {
	address, port := p.dest.Addr(), p.dest.Port()
	if m.States != 0 && m.States&p.states == 0 {
		return false
	}
	if !address.IsValid() {
		return true
	}
	if m.Source.IsValid() && (m.Source.Addr().Is4() != address.Is4() || p.source.IsValid() && !m.Source.Contains(p.source)) {
		return false
	}
	return (!m.Dest.IsValid() || m.Dest.Contains(address)) &&
		(m.Protocol == 0 || m.Protocol == uint8(p.protocol)) &&
		(m.LastPort == 0 || m.FirstPort <= port && port <= m.LastPort) &&
		(m.Multiport[0] == 0 || slices.Contains(m.Multiport[:], port)) &&
		namesLink(m.Out, p.out) &&
		(m.In == "" || p.in == nil || slices.ContainsFunc(p.in, func(link string) bool { return namesLink(m.In, link) }))
}

// surelyMatches is true only if every part of the match is understood.
func (p packet) surelyMatches(m netfilter.Match) bool {
	return p.mayMatch(m) && !m.More && m.MarkBits == 0 && m.SourceType == 0 && m.DestType == 0
}

func namesLink(pattern, link string) bool {
	prefix, isPrefix := strings.CutSuffix(pattern, "+")
	return pattern == "" || pattern == link || isPrefix && strings.HasPrefix(link, prefix)
}
