package netfilter

import (
	"cmp"
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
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
		Header: netlink.Header{
			Type:  netlink.HeaderType(m.Subsystem)<<8 | netlink.HeaderType(m.Type),
			Flags: netlink.Request | m.Flags | flags,
		},
		Data: append(header, marshal(m.Attributes...)...),
	}
}

// The kernel makes the parts of a dump as large as the reader's buffer, up to bufferSize, and keeps one part ahead.
const bufferSize, smallBufferSize = 32 << 10, 8 << 10

// Conn is a socket that opens on first use. It is for one goroutine. It has no
// deadline, because the kernel has queued its answer when the send call returns.
type Conn struct {
	socket *socket
	// opened also holds the sockets that were left in the middle of an answer.
	opened []*socket
	// asked is true once the kernel has said whether it has nf_tables. Where it
	// has not, every request would make it run modprobe again.
	asked, noNftables bool
	// small is for the dumps that may be left early. It has a bufferSize of its own.
	small      *Conn
	bufferSize int
}

// inSmallParts returns a Conn for which the kernel lists little that is not read.
func (c *Conn) inSmallParts() *Conn {
	if c.small == nil {
		c.small = &Conn{asked: c.asked, noNftables: c.noNftables, bufferSize: smallBufferSize}
	}
	return c.small
}

// Close closes the socket; the next request opens another. After anybody has
// deleted a rule it waits some 10 ms for the kernel, so hold no lock across it.
func (c *Conn) Close() {
	for _, socket := range c.opened {
		unix.Close(socket.fd)
	}
	if c.small != nil {
		c.small.Close()
	}
	*c = Conn{}
}

var generationRequest = Nftables(unix.NFT_MSG_GETGEN, unix.AF_UNSPEC)

// Generation returns the number that every nf_tables commit increases.
func (c *Conn) Generation() (uint32, error) {
	answer, err := c.Get(generationRequest)
	return uint32(answer.NumberOf(unix.NFTA_GEN_ID)), err
}

// Get sends one request, and returns the object in the answer, if there is one.
func (c *Conn) Get(request Message) (answer Attributes, err error) {
	if err := c.require(request.Subsystem); err != nil {
		return nil, err
	}
	err = c.exchange([]netlink.Message{request.encode(netlink.Acknowledge)}, func(reply netlink.Message) bool {
		answer = reply.Data[4:]
		return true
	})
	return answer, err
}

// Dump asks for all objects of a kind.
func (c *Conn) Dump(request Message, visit Visitor) error {
	if err := c.require(request.Subsystem); err != nil {
		return err
	}
	sinceInterrupted := bufferSize
	err := c.exchange([]netlink.Message{request.encode(netlink.Dump)}, func(reply netlink.Message) bool {
		interrupted := reply.Header.Flags&netlink.DumpInterrupted != 0
		if interrupted {
			sinceInterrupted = 0
		}
		sinceInterrupted += len(reply.Data)
		return reply.Header.Type == netlink.Done || visit(reply.Data[4:], interrupted)
	})
	// A commit unlinks rules a moment after it starts a generation, so one just
	// before the last part can still shift the end out of the dump.
	if err == nil && c.socket != nil && request.Subsystem == unix.NFNL_SUBSYS_NFTABLES && sinceInterrupted < bufferSize {
		return ErrInterrupted
	}
	return err
}

// require fails if the subsystem is a part of nf_tables, and the kernel lacks that.
func (c *Conn) require(subsystem uint8) error {
	if subsystem != unix.NFNL_SUBSYS_NFTABLES && subsystem != unix.NFNL_SUBSYS_NFT_COMPAT {
		return nil
	}
	if !c.asked {
		err := c.exchange([]netlink.Message{generationRequest.encode(netlink.Acknowledge)}, ignoreReply)
		if c.noNftables = LacksSubsystem(err); err != nil && !c.noNftables {
			return err
		}
		c.asked = true
	}
	if c.noNftables {
		return cause.Wrap(cause.KernelUnsupported, errNoNftables).WithRemedy(loadRemedy("nf_tables"))
	}
	return nil
}

// exchange shows visit each reply up to the acknowledgement, or up to and with the end of a dump.
func (c *Conn) exchange(requests []netlink.Message, visit func(netlink.Message) bool) (err error) {
	if c.socket == nil {
		if c.socket, err = dial(cmp.Or(c.bufferSize, bufferSize)); err != nil {
			return classify(dialError(err))
		}
		c.opened = append(c.opened, c.socket)
	}
	if err := c.socket.send(requests); err != nil {
		return classify(err)
	}
	for {
		packet, err := c.socket.receive()
		if err != nil {
			return classify(err)
		}
		for len(packet) > 0 {
			var reply netlink.Message
			if err := reply.UnmarshalBinary(packet); err != nil {
				return err
			}
			packet = packet[(reply.Header.Length+3)&^3:]
			switch err := refusalIn(reply); {
			case err != nil, reply.Header.Type == netlink.Error:
				return classify(err)
			case !visit(reply):
				c.socket = nil // nothing but closing it ends a dump early
				return nil
			case reply.Header.Type == netlink.Done:
				return nil
			}
		}
	}
}

func ignoreReply(netlink.Message) bool { return true }
