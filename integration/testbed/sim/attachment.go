// Package sim is the harness of the seeded tests. It plays a container runtime
// and its interface plugin on a testbed node, thousands of times over: it starts
// containers, calls the plugin, keeps libcni's cache and sends packets.
package sim

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// Network is a conflist's name and version, and its entry for the plugin.
type Network struct {
	Name, Version string
	// Keys are JSON members, such as `"snat": false`.
	Keys []string
}

// With returns the network with more keys.
func (n Network) With(keys ...string) Network {
	n.Keys = slices.Concat(n.Keys, keys)
	return n
}

// Members are the JSON members of the network's requests.
func (n Network) Members() string {
	header := fmt.Sprintf(`"name": %q, "cniVersion": %q`, n.Name, n.Version)
	return strings.Join(append([]string{header}, n.Keys...), ", ")
}

// Attachment is one interface of a container on one network. It is plain data,
// so several hosts can have the same one.
type Attachment struct {
	// Container is a short name with no dot, by which its servers answer.
	Container string
	Network   Network
	Link      wire.Link
	Ports     []testbed.Port
}

// ContainerID is as long as a runtime's, and begins with the container's name.
func (a Attachment) ContainerID() string {
	return fmt.Sprintf("%s.%x", a.Container, sha256.Sum256([]byte(a.Container)))[:64]
}

// ContainerOf returns the name in a ContainerID.
func ContainerOf(id string) string {
	name, _, _ := strings.Cut(id, ".")
	return name
}

func (a Attachment) String() string { return a.Container + "/" + a.Link.Name }

// Has reports whether the address is one of the attachment's.
func (a Attachment) Has(address netip.Addr) bool {
	return slices.ContainsFunc(a.Link.Addresses(), func(p netip.Prefix) bool { return p.Addr() == address })
}

// Spellings are the ways to write each protocol.
var Spellings = map[string][]string{"tcp": {"tcp", "TCP", "6"}, "udp": {"udp", "UDP", "17"}}

// Maps returns the container ports to which the attachment maps a probe to one of the node's addresses.
func (a Attachment) Maps(probe wire.Probe) (ports []int) {
	if a.Link.Reach(probe.To.Addr()) == wire.NoAddress {
		return nil
	}
	for _, port := range a.Ports {
		if Covers(port, probe) {
			ports = append(ports, port.Container)
		}
	}
	return ports
}

// Covers reports whether a mapping applies to a probe to one of the node's addresses.
func Covers(port testbed.Port, probe wire.Probe) bool {
	if port.Host != int(probe.To.Port()) || !slices.Contains(Spellings[probe.Protocol], port.Protocol) {
		return false
	}
	if port.HostIP == "" {
		return true
	}
	hostIP, to := netip.MustParseAddr(port.HostIP), probe.To.Addr()
	return hostIP == to || hostIP.IsUnspecified() && hostIP.Is4() == to.Is4()
}
