package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// Family is a protocol family, as netfilter numbers them.
type Family uint8

// The families. Host ports are in the first two.
const (
	IPv4 Family = unix.NFPROTO_IPV4
	IPv6 Family = unix.NFPROTO_IPV6
	Inet Family = unix.NFPROTO_INET
)

// ErrInterrupted means that the kernel's data changed after a dump's last item,
// so that there may have been more.
var ErrInterrupted = errors.New("the rules changed while they were read")

// Visitor takes an item of a dump, and returns false to end it. The item is valid
// only during the call, which must not use the Conn. At a seam the kernel's data
// changed just before the item, so that others may be skipped or repeated there.
type Visitor func(item Attributes, seam bool) bool

// Message is one request.
type Message struct {
	Subsystem, Type uint8
	Flags           uint16
	Family          Family
	Attributes      Attributes
}

// Nftables is a request to nf_tables.
func Nftables(kind uint8, family Family, attributes Attributes) Message {
	return Message{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Type: kind, Family: family, Attributes: attributes}
}

const genericHeaderLength = 4 // struct nfgenmsg

func (m Message) appendTo(packet []byte, flags uint16, sequence uint32) []byte {
	packet = binary.NativeEndian.AppendUint32(packet, uint32(unix.NLMSG_HDRLEN+genericHeaderLength+len(m.Attributes)))
	packet = binary.NativeEndian.AppendUint16(packet, uint16(m.Subsystem)<<8|uint16(m.Type))
	packet = binary.NativeEndian.AppendUint16(packet, unix.NLM_F_REQUEST|m.Flags|flags)
	packet = binary.NativeEndian.AppendUint32(packet, sequence)
	packet = binary.NativeEndian.AppendUint32(packet, 0)
	packet = append(packet, byte(m.Family), unix.NFNETLINK_V0, 0, 0)
	if m.Subsystem == unix.NFNL_SUBSYS_NONE { // a batch's delimiter names the subsystem here
		packet[len(packet)-1] = unix.NFNL_SUBSYS_NFTABLES
	}
	return append(packet, m.Attributes...)
}

// Conn is a socket that opens on first use. It is for one goroutine.
//
// It has no deadline because it never waits: the kernel does the work inside
// the send call, and has queued its answer when that returns.
type Conn struct {
	fd     int
	open   bool
	buffer []byte
}

// Get asks for one object.
func (c *Conn) Get(request Message) (answer Attributes, err error) {
	err = c.exchange(request.appendTo(nil, unix.NLM_F_ACK, 0), func(item Attributes, _ bool) bool {
		answer = append(answer, item...)
		return true
	})
	return answer, err
}

// Dump asks for all objects of a kind.
func (c *Conn) Dump(request Message, visit Visitor) error {
	return c.exchange(request.appendTo(nil, unix.NLM_F_DUMP, 0), visit)
}

// Commit applies nf_tables requests, all of them or none.
func (c *Conn) Commit(batch []Message) error {
	packet := Message{Type: unix.NFNL_MSG_BATCH_BEGIN}.appendTo(nil, 0, 0)
	for i, request := range batch {
		// Failures are always reported, and before the one acknowledgement that
		// is asked for, so a success cannot overflow the socket.
		var flags uint16
		if i == len(batch)-1 {
			flags = unix.NLM_F_ACK
		}
		packet = request.appendTo(packet, flags, uint32(i+1))
	}
	packet = Message{Type: unix.NFNL_MSG_BATCH_END}.appendTo(packet, 0, 0)
	return c.exchange(packet, func(Attributes, bool) bool { return true })
}

func (c *Conn) exchange(packet []byte, visit Visitor) error {
	if err := c.send(packet); err != nil {
		return Explain(err)
	}
	for {
		size, _, err := unix.Recvfrom(c.fd, c.buffer, unix.MSG_DONTWAIT)
		var replies []syscall.NetlinkMessage
		if err == nil {
			replies, err = syscall.ParseNetlinkMessage(c.buffer[:size])
		}
		if err != nil {
			c.Close()
			return fmt.Errorf("reading from netlink: %w", err)
		}
		for _, reply := range replies {
			seam := reply.Header.Flags&unix.NLM_F_DUMP_INTR != 0
			if reply.Header.Type == unix.NLMSG_ERROR || reply.Header.Type == unix.NLMSG_DONE {
				code := -int32(binary.NativeEndian.Uint32(reply.Data))
				if code == 0 && seam {
					return ErrInterrupted
				} else if code == 0 {
					return nil
				}
				if len(packet) > int(binary.NativeEndian.Uint32(packet)) {
					c.Close() // a batch may have more to say
				}
				return Explain(unix.Errno(code))
			}
			if !visit(reply.Data[genericHeaderLength:], seam) {
				c.Close() // nothing else stops a dump
				return nil
			}
		}
	}
}

func (c *Conn) send(packet []byte) error {
	if !c.open {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
		if err != nil {
			return err
		}
		c.fd, c.open = fd, true
	}
	if c.buffer == nil {
		c.buffer = make([]byte, 32<<10) // the most that the kernel sends at once
	}
	if len(packet) > len(c.buffer) {
		// A user namespace may not force the size. It gets net.core.wmem_max,
		// and the send fails if that is too little.
		if unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, len(packet)) != nil {
			_ = unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, len(packet))
		}
	}
	return unix.Sendto(c.fd, packet, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
}

// Close lets go of the socket. The next request opens another.
//
// After anybody has deleted a rule, the last close of a netfilter socket waits
// for the kernel to free it, some 10 ms, although the rule is already out of
// force. So the last reference is left to the kernel, in a Unix socket that
// holds itself in flight and that the kernel's collector frees in the background.
func (c *Conn) Close() {
	if !c.open {
		return
	}
	c.open = false
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(pair[0])
		defer unix.Close(pair[1])
		_ = unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(c.fd, pair[1]), nil, 0) // else the close waits
	}
	unix.Close(c.fd)
}

// Explain gives a cause to the refusals that any call into netfilter can meet.
func Explain(err error) error {
	switch {
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return cause.Wrap(cause.PermissionDenied, fmt.Errorf("netfilter needs CAP_NET_ADMIN: %w", err))
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EAFNOSUPPORT), errors.Is(err, unix.EOPNOTSUPP):
		return cause.Wrap(cause.KernelUnsupported, fmt.Errorf("the kernel lacks nf_tables or a part of it: %w", err))
	}
	return err
}

// Absent reports whether a read failed because there is no such object, or no
// such subsystem or family in this kernel.
func Absent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL) || cause.Is(err, cause.KernelUnsupported)
}
