package explain

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// Socket is one that waits for new clients.
type Socket struct {
	Protocol hostport.Protocol
	netip.AddrPort
	Inode  uint32
	v6Only bool
}

func (s Socket) String() string {
	text := fmt.Sprintf("%s/%s", s.AddrPort, s.Protocol)
	if s.v6Only && s.Addr().IsUnspecified() {
		return text + " (IPv6 only)"
	}
	return text
}

// serves reports whether the socket takes packets for an address, which may stand for all of a family.
func (s Socket) serves(ip netip.Addr) bool {
	return overlap(s.Addr(), ip) || s.Addr() == netip.IPv6Unspecified() && !s.v6Only
}

// hasSCTP is asked before any use of SCTP. That would load the kernel's module,
// which breaks the SCTP stacks that pods run in user space.
func hasSCTP() bool {
	_, err := os.Stat("/proc/net/sctp")
	return err == nil
}

// allSockets reads the current network namespace. It asks sock_diag itself because
// vishvananda/netlink lists every connection, knows no SCTP, and omits IPV6_V6ONLY.
func allSockets() []Socket {
	const unconnected, listening = 7, 10 // TCP_CLOSE and TCP_LISTEN
	sockets := append(listSockets(hostport.TCP, listening), listSockets(hostport.UDP, unconnected)...)
	if hasSCTP() {
		return append(sockets, listSockets(hostport.SCTP, listening)...)
	}
	return sockets
}

func listSockets(protocol hostport.Protocol, state int) (sockets []Socket) {
	for _, family := range xtables.Families() {
		const requestLength = 56 // struct inet_diag_req_v2
		question := make([]byte, requestLength)
		question[0], question[1] = byte(family), byte(protocol)
		binary.NativeEndian.PutUint32(question[4:], 1<<state)
		request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		request.AddRawData(question)
		answers, _ := whole(func() ([][]byte, error) {
			return request.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
		})
		for _, answer := range answers {
			sockets = append(sockets, parseSocket(protocol, answer)...)
		}
	}
	slices.SortFunc(sockets, func(a, b Socket) int { return a.Compare(b.AddrPort) })
	return sockets
}

// parseSocket reads a struct inet_diag_msg. An SCTP socket may have several addresses.
func parseSocket(protocol hostport.Protocol, message []byte) (sockets []Socket) {
	const portOffset, addressOffset, inodeOffset, length = 4, 8, 68, 72
	const v6Only, locals, sockaddrLength = 11, 12, 128 // INET_DIAG_SKV6ONLY, INET_DIAG_LOCALS
	if len(message) < length {
		return nil
	}
	attributes := netfilter.Attributes(message[length:])
	add := func(family uint16, v4, v6 []byte) {
		ip := addrOf(v6[:16])
		if family == unix.AF_INET {
			ip = addrOf(v4[:4])
		}
		at := netip.AddrPortFrom(ip, binary.BigEndian.Uint16(message[portOffset:]))
		sockets = append(sockets, Socket{protocol, at, binary.NativeEndian.Uint32(message[inodeOffset:]),
			attributes.Get(v6Only).Number() != 0})
	}
	for rest := attributes.Get(locals); len(rest) >= sockaddrLength; rest = rest[sockaddrLength:] {
		add(binary.NativeEndian.Uint16(rest), rest[4:], rest[8:])
	}
	if sockets == nil {
		add(uint16(message[0]), message[addressOffset:], message[addressOffset:])
	}
	return sockets
}

// listeners returns the sockets that take the packets for count ports of an address. No port is mapped at ::1.
func (n network) listeners(protocol hostport.Protocol, ip netip.Addr, first uint16, count int) (found []Socket) {
	for _, s := range n.sockets {
		// Unsigned, so that a port below the first is far beyond the last.
		if int(s.Port()-first) < count && s.Protocol == protocol && s.serves(ip) && s.Addr() != netip.IPv6Loopback() {
			found = append(found, s)
		}
	}
	return found
}

// HostSockets returns the node's own sockets whose clients a row takes.
func (c *Checker) HostSockets(row inventory.Row) []Socket {
	return c.listeners(row.Protocol, row.HostIP, row.HostPort, row.Count)
}

// Process is one that has a socket open.
type Process struct {
	PID  int
	Name string
}

func (p Process) String() string {
	if p.PID == 0 {
		return "a process that cannot be seen from here"
	}
	return fmt.Sprintf("PID %d (%s)", p.PID, p.Name)
}

// Holders finds a process for each of the sockets, by inode, in one pass over /proc.
// It prefers any other to PID 1, which keeps the sockets that it has passed on.
func Holders(sockets ...Socket) map[uint32]Process {
	wanted, holders := map[string]uint32{}, map[uint32]Process{}
	for _, s := range sockets {
		wanted[fmt.Sprintf("socket:[%d]", s.Inode)] = s.Inode
	}
	if len(wanted) == 0 {
		return holders
	}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, path := range descriptors {
		target, _ := os.Readlink(path)
		if inode, ok := wanted[target]; ok && holders[inode].PID <= 1 {
			folder := filepath.Dir(filepath.Dir(path))
			pid, _ := strconv.Atoi(filepath.Base(folder))
			name, _ := os.ReadFile(folder + "/comm")
			holders[inode] = Process{pid, strings.TrimSpace(string(name))}
		}
	}
	return holders
}

func whoListens(s Socket) string { return fmt.Sprintf("%s listens on %s", Holders(s)[s.Inode], s) }
