package explain

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// HostPort is a port as an operator types it.
type HostPort struct {
	// Address is zero for any address, and 0.0.0.0 or :: for any of one family.
	Address netip.Addr
	// Port has no Protocol if none was typed.
	hostport.Port
}

// ParseHostPort reads [HOSTIP:]PORT[/PROTOCOL].
func ParseHostPort(text string) (p HostPort, err error) {
	rest, protocol, hasProtocol := strings.Cut(strings.TrimSpace(text), "/")
	if hasProtocol && p.Protocol.UnmarshalText([]byte(protocol)) != nil {
		return HostPort{}, fmt.Errorf("%q: the protocol must be tcp, udp or sctp", text)
	}
	if colon := strings.LastIndexByte(rest, ':'); colon >= 0 {
		host, err := netip.ParseAddrPort(rest[:colon] + ":0")
		if err != nil {
			return HostPort{}, fmt.Errorf("%q: the host must be an IP address, as in 192.0.2.1:8080 or [2001:db8::1]:8080",
				text)
		}
		p.Address, rest = host.Addr().Unmap().WithZone(""), rest[colon+1:]
	}
	number, err := strconv.ParseUint(rest, 10, 16)
	if err != nil || number == 0 {
		return HostPort{}, fmt.Errorf("%q: the port must be a number from 1 to 65535", text)
	}
	p.Number = uint16(number)
	return p, nil
}

// In reports whether a row maps the port.
func (p HostPort) In(row inventory.Row) bool {
	return (p.Protocol == 0 || p.Protocol == row.Protocol) && overlap(p.Address, row.HostIP) &&
		row.HostPort <= p.Number && int(p.Number) < int(row.HostPort)+row.Count
}

// ParseAddress reads an IP address, and gives it the form that it has in packets.
func ParseAddress(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(strings.TrimSpace(text))
	return address.Unmap().WithZone(""), err
}

func (p HostPort) String() string {
	if !p.Address.IsValid() {
		return p.Port.String()
	}
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(p.Address, p.Number), p.Protocol)
}

// overlap reports whether two addresses, each of which may stand for many, have one in common.
func overlap(a, b netip.Addr) bool {
	return !a.IsValid() || !b.IsValid() || a.Is4() == b.Is4() && (a == b || a.IsUnspecified() || b.IsUnspecified())
}
