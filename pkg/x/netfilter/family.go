package netfilter

import "golang.org/x/sys/unix"

// Family is a protocol family, as netfilter numbers them.
type Family uint8

// The families. Host ports are in the first two.
const (
	IPv4 Family = unix.NFPROTO_IPV4
	IPv6 Family = unix.NFPROTO_IPV6
	Inet Family = unix.NFPROTO_INET
)

func (f Family) String() string {
	switch f {
	case IPv6:
		return "IPv6"
	case Inet:
		return "inet"
	}
	return "IPv4"
}

// MarshalText gives the name that String gives.
func (f Family) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// Command is "iptables" or "ip6tables".
func (f Family) Command() string {
	if f == IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// Keyword is the family's name in nft's language. It also starts the names of the legacy modules and files.
func (f Family) Keyword() string {
	switch f {
	case IPv6:
		return "ip6"
	case Inet:
		return "inet"
	}
	return "ip"
}
