package hostport

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Protocol is a transport protocol. Its value is the IP protocol number.
type Protocol uint8

// The protocols that have host ports.
const (
	TCP  Protocol = unix.IPPROTO_TCP
	UDP  Protocol = unix.IPPROTO_UDP
	SCTP Protocol = unix.IPPROTO_SCTP
)

// Protocols lists them in the order in which stock portmap writes their jumps.
var Protocols = []Protocol{SCTP, TCP, UDP}

// Valid reports whether p is one of Protocols.
func (p Protocol) Valid() bool { return slices.Contains(Protocols, p) }

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return strconv.Itoa(int(p))
}

// MarshalText gives the name.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText takes a name in any letter case.
func (p *Protocol) UnmarshalText(name []byte) error {
	for _, *p = range Protocols {
		if strings.EqualFold(string(name), p.String()) {
			return nil
		}
	}
	return fmt.Errorf("unknown protocol %q", name)
}

// Port is a host port.
type Port struct {
	Protocol Protocol
	Number   uint16
}

func (p Port) String() string { return fmt.Sprintf("%d/%s", p.Number, p.Protocol) }

// Mapping is one entry of portMappings.
type Mapping struct {
	Protocol Protocol `json:"protocol"`
	// HostIP is zero for every local address, and 0.0.0.0 or :: for those of one family.
	HostIP        netip.Addr `json:"hostIP,omitzero"`
	HostPort      uint16     `json:"hostPort"`
	ContainerPort uint16     `json:"containerPort"`
}

// In reports whether the mapping applies to a family.
func (m Mapping) In(family xtables.Family) bool {
	return !m.HostIP.IsValid() || xtables.FamilyOf(m.HostIP) == family
}

// Mappings are in the request's order. As JSON, a range of ports is one item.
type Mappings []Mapping

type mappingRun struct {
	Mapping
	Count int `json:"count"`
}

// MarshalJSON implements json.Marshaler.
func (ms Mappings) MarshalJSON() ([]byte, error) {
	runs := []mappingRun{}
	var next Mapping
	for _, m := range ms {
		if len(runs) == 0 || m != next {
			runs = append(runs, mappingRun{Mapping: m})
		}
		runs[len(runs)-1].Count++
		next = Mapping{m.Protocol, m.HostIP, m.HostPort + 1, m.ContainerPort + 1}
	}
	return json.Marshal(runs)
}

// UnmarshalJSON implements json.Unmarshaler.
func (ms *Mappings) UnmarshalJSON(text []byte) error {
	var runs []mappingRun
	if err := json.Unmarshal(text, &runs); err != nil {
		return err
	}
	*ms = nil
	for _, run := range runs {
		if !run.Protocol.Valid() || run.Count < 1 || min(run.HostPort, run.ContainerPort) == 0 || run.Count > 1<<16-int(max(run.HostPort, run.ContainerPort)) {
			return fmt.Errorf("%+v is no range of ports", run)
		}
		for i := range uint16(run.Count) {
			*ms = append(*ms, Mapping{run.Protocol, run.HostIP, run.HostPort + i, run.ContainerPort + i})
		}
	}
	return nil
}

// PortSet is a set of host ports. A nil set is empty.
type PortSet [3][1 << 16 / 64]uint64

func (s *PortSet) word(port Port) (word *uint64, bit uint64) {
	row := 0
	switch port.Protocol {
	case UDP:
		row = 1
	case SCTP:
		row = 2
	}
	return &s[row][port.Number/64], 1 << (port.Number % 64)
}

// Add adds a port.
func (s *PortSet) Add(port Port) {
	word, bit := s.word(port)
	*word |= bit
}

// Has reports whether the set holds the port.
func (s *PortSet) Has(port Port) bool {
	if s == nil {
		return false
	}
	word, bit := s.word(port)
	return *word&bit != 0
}

// HasAny reports whether the set holds a port from first to last.
func (s *PortSet) HasAny(protocol Protocol, first, last uint16) bool {
	for number := int(first); s != nil && number <= int(last); number++ {
		if s.Has(Port{protocol, uint16(number)}) {
			return true
		}
	}
	return false
}
