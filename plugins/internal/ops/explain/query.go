package explain

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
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
		address, bracketed := strings.CutPrefix(rest[:colon], "[")
		address, closed := strings.CutSuffix(address, "]")
		if p.Address, err = ParseAddress(address); err != nil || bracketed != closed || p.Address.Is6() && !bracketed {
			return HostPort{}, fmt.Errorf("%q: the host must be an IP address, as in 192.0.2.1:8080 or [2001:db8::1]:8080", text)
		}
		rest = rest[colon+1:]
	}
	number, err := strconv.ParseUint(rest, 10, 16)
	if err != nil || number == 0 {
		return HostPort{}, fmt.Errorf("%q: the port must be a number from 1 to 65535", text)
	}
	p.Number = uint16(number)
	return p, nil
}

// ParseAddress reads an IP address, and gives it the form that it has in packets.
func ParseAddress(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(strings.TrimSpace(text))
	if err != nil {
		return netip.Addr{}, errors.New("not an IP address")
	}
	return address.Unmap().WithZone(""), nil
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
