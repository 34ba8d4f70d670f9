package netfilter

import (
	"context"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// ErrChanged means that a change lost a race: the rules that it was made for
// are no longer there. Nothing was changed; read them again and retry.
var ErrChanged = errors.New("another program changed the rules at the same time")

// version says which table a rule's handle is from. A table never gives a
// handle twice, but a reload makes a new table that counts from 1 again.
type version struct {
	generation uint32
	// table is the table's own handle, or absentTable.
	table uint64
}

const (
	absentTable = ^uint64(0)
	tableHandle = 4 // NFTA_TABLE_HANDLE
)

func (t NFT) handle() (uint64, error) {
	answer, err := t.Conn.Get(t.Request(unix.NFT_MSG_GETTABLE))
	if Absent(err) {
		return absentTable, nil
	}
	return answer.NumberOf(tableHandle), err
}

func (t NFT) version() (v version, err error) {
	if v.generation, err = t.Conn.Generation(); err != nil && !Absent(err) {
		return v, err
	}
	v.table, err = t.handle()
	return v, err
}

// Pin returns the table as it is now. Call it before reading rules whose handles a batch will use.
func (t NFT) Pin() (NFT, error) {
	now, err := t.version()
	t.pin = &now
	return t, err
}

// WasAbsent reports whether Pin found no such table.
func (t NFT) WasAbsent() bool { return t.pin != nil && t.pin.table == absentTable }

// CheckHandles returns ErrChanged unless the handles that were read since Pin
// still name the same rules, or none. The answer holds for the generation that it returns.
func (t NFT) CheckHandles() (generation uint32, err error) {
	if t.pin == nil {
		return 0, fmt.Errorf("table %s was not pinned before its handles were read", t.Name)
	}
	now, err := t.version()
	if err == nil && now.table != t.pin.table {
		err = t.changed()
	}
	return now.generation, err
}

// ChangedSincePin returns ErrChanged if anybody has committed since Pin.
func (t NFT) ChangedSincePin() error {
	if now, err := t.Conn.Generation(); err == nil && t.pin != nil && now != t.pin.generation {
		return t.changed()
	}
	return nil
}

func (t NFT) changed() error {
	return cause.Wrap(cause.LockTimeout, fmt.Errorf("table %s: %w", t.Name, ErrChanged)).WithRemedy(`retry, or raise "timeout"`)
}

// CommitWithHandles is Commit for a batch that names rules by their handles.
// The kernel takes it only in the generation in which they were last checked.
// That check is two small requests, so others' commits cost no new read.
func (t NFT) CommitWithHandles(ctx context.Context, batch []Message) error {
	messages := append(openBatch(batch), batchEnd.encode(0))
	for {
		generation, err := t.CheckHandles()
		if err != nil {
			return err
		}
		begin := batchBegin
		begin.Attributes = []netlink.Attribute{Uint32(unix.NFNL_BATCH_GENID, generation)}
		messages[0] = begin.encode(0)
		// No pause: the kernel's lock paces the tries, and is free right after a commit.
		if err := t.Conn.sendBatch(messages); !Refused(err, unix.ERESTART) {
			return err
		}
		if ctx.Err() != nil {
			return t.changed()
		}
	}
}

// Commit applies nf_tables requests that name no handle, all of them or none.
func (c *Conn) Commit(batch []Message) error {
	return c.sendBatch(append(openBatch(batch), batchEnd.encode(0)))
}

// Validate has the kernel check a batch, load the modules for it, and drop it.
func (c *Conn) Validate(batch []Message) error { return c.sendBatch(openBatch(batch)) }

var (
	batchBegin = Message{Type: unix.NFNL_MSG_BATCH_BEGIN}
	batchEnd   = Message{Type: unix.NFNL_MSG_BATCH_END}
)

// openBatch encodes a batch without the end that commits it.
func openBatch(batch []Message) []netlink.Message {
	messages := []netlink.Message{batchBegin.encode(0)}
	for _, request := range batch {
		messages = append(messages, request.encode(0))
	}
	// Failures are always reported, and before this one acknowledgement.
	messages[len(batch)].Header.Flags |= netlink.Acknowledge
	return messages
}

func (c *Conn) sendBatch(messages []netlink.Message) error {
	if err := c.require(unix.NFNL_SUBSYS_NFTABLES); err != nil {
		return err
	}
	err := c.exchange(messages, ignoreReply)
	// A failed batch leaves a reply in the socket for each bad request.
	for more := err != nil && c.socket != nil; more; {
		_, drained := c.socket.receive()
		more = drained == nil
	}
	return err
}
