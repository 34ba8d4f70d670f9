package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/mdlayher/netlink"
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

// ErrInterrupted means that the ruleset changed at the end of a dump, which may
// therefore lack its last items.
var ErrInterrupted = errors.New("the rules changed while they were read")

// Visitor takes an item of a dump, and returns false to end it. It must not use
// the Conn. If interrupted is true, the ruleset changed just before the item, so
// that others may have been skipped or repeated there.
type Visitor func(item Attributes, interrupted bool) bool

// Message is one request.
type Message struct {
	Subsystem, Type uint8
	Flags           netlink.HeaderFlags
	Family          Family
	Attributes      []netlink.Attribute
}

// Nftables is a request to nf_tables.
func Nftables(kind uint8, family Family, attributes ...netlink.Attribute) Message {
	return Message{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Type: kind, Family: family, Attributes: attributes}
}

func (m Message) encode(flags netlink.HeaderFlags) netlink.Message {
	header := []byte{byte(m.Family), unix.NFNETLINK_V0, 0, 0} // struct nfgenmsg
	if m.Subsystem == unix.NFNL_SUBSYS_NONE {
		header[3] = unix.NFNL_SUBSYS_NFTABLES // the start and end of a batch name the subsystem here
	}
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(m.Subsystem)<<8 | netlink.HeaderType(m.Type), Flags: netlink.Request | m.Flags | flags},
		Data:   append(header, marshal(m.Attributes...)...),
	}
}

// bufferSize is the most that the kernel sends at once.
const bufferSize = 32 << 10

// Conn is a socket that opens on first use. It is for one goroutine. It has no
// deadline, because the kernel has queued its answer when the send call returns.
type Conn struct {
	socket *netlink.Conn
	// opened also holds the sockets that were left in the middle of an answer.
	opened []*netlink.Conn
}

// Close closes the socket; the next request opens another. After anybody has
// deleted a rule it waits some 10 ms for the kernel, so hold no lock across it.
func (c *Conn) Close() {
	for _, socket := range c.opened {
		socket.Close()
	}
	*c = Conn{}
}

// Generation returns the number that every nf_tables commit increases.
func (c *Conn) Generation() (uint32, error) {
	answer, err := c.Get(Nftables(unix.NFT_MSG_GETGEN, unix.AF_UNSPEC))
	return uint32(answer.Get(unix.NFTA_GEN_ID).Number()), err
}

// Get sends one request, and returns the object in the answer, if there is one.
func (c *Conn) Get(request Message) (answer Attributes, err error) {
	err = c.exchange([]netlink.Message{request.encode(netlink.Acknowledge)}, func(reply netlink.Message) bool {
		answer = reply.Data[4:]
		return true
	})
	return answer, err
}

// Dump asks for all objects of a kind.
func (c *Conn) Dump(request Message, visit Visitor) error {
	var last []byte
	err := c.exchange([]netlink.Message{request.encode(netlink.Dump)}, func(reply netlink.Message) bool {
		last = reply.Data
		return visit(reply.Data[4:], reply.Header.Flags&netlink.DumpInterrupted != 0)
	})
	if err != nil || last == nil || c.socket == nil || request.Subsystem != unix.NFNL_SUBSYS_NFTABLES {
		return err
	}
	// The library hides the flags of a dump's final message, but each item has the generation's low bits.
	now, err := c.Generation()
	if err == nil && uint16(now) != binary.BigEndian.Uint16(last[2:]) {
		return ErrInterrupted
	}
	return err
}

// Commit applies nf_tables requests, all of them or none.
func (c *Conn) Commit(batch []Message) error {
	messages := []netlink.Message{Message{Type: unix.NFNL_MSG_BATCH_BEGIN}.encode(0)}
	for _, request := range batch {
		messages = append(messages, request.encode(0))
	}
	// Failures are always reported, and before this one acknowledgement.
	messages[len(batch)].Header.Flags |= netlink.Acknowledge
	err := c.exchange(append(messages, Message{Type: unix.NFNL_MSG_BATCH_END}.encode(0)), nil)
	if err != nil {
		c.socket = nil // more failures may be queued
	}
	return err
}

func (c *Conn) exchange(requests []netlink.Message, visit func(netlink.Message) bool) error {
	if err := c.send(requests); err != nil {
		return classify(err)
	}
	for {
		for reply, err := range c.socket.ReceiveIter() {
			if err != nil {
				return classify(err)
			}
			if acknowledged := reply.Header.Type == netlink.Error; acknowledged || !visit(reply) {
				// Only a deadline keeps the library from reading on to the end of a dump.
				_ = c.socket.SetReadDeadline(time.Unix(1, 0))
				if !acknowledged {
					c.socket = nil
				}
				return nil
			}
		}
		if requests[0].Header.Flags&netlink.Dump == netlink.Dump {
			return nil
		}
	}
}

func (c *Conn) send(requests []netlink.Message) error {
	if c.socket == nil {
		socket, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: bufferSize})
		if err != nil {
			return err
		}
		c.socket, c.opened = socket, append(c.opened, socket)
		// Keep the first failure of a batch readable, however large or many they are.
		_ = socket.SetOption(netlink.CapAcknowledge, true)
		_ = socket.SetOption(netlink.NoENOBUFS, true)
		// In a user namespace this gets net.core.wmem_max, and a larger batch fails.
		_ = socket.SetWriteBuffer(1 << 29)
	}
	_ = c.socket.SetReadDeadline(time.Time{})
	_, err := c.socket.SendMessages(requests)
	return err
}

// classify gives a cause to the refusals that any call into netfilter can meet.
func classify(err error) error {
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
