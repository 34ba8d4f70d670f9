// Package trace has the kernel report the way that a connection to one port takes
// through netfilter. It sets nftrace from a table of its own, and reads the
// reports from netlink; no library decodes those.
package trace

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const (
	// tick is how often legacy's counters are read. The shorter it is, the less
	// other traffic they count along with the traced packet.
	tick = 20 * time.Millisecond
	// hookTime is ample for a packet to get from one hook to the next.
	hookTime = 250 * time.Millisecond
	// replyTime allows for a neighbour solicitation that has to be repeated.
	replyTime = 2 * time.Second
	// datagramReplyTime is short because a UDP service need not reply at all.
	datagramReplyTime = 500 * time.Millisecond

	bufferSize = 4 << 20
)

// Selector says which connections to trace.
type Selector struct {
	nftables.TraceSelector
	// Ingress are the links on which the trace starts at that hook, which comes before prerouting.
	Ingress []string
}

// Tracer is a trace in progress.
type Tracer struct {
	Selector
	conn   netfilter.Conn
	table  string
	events *netlink.Conn
	queued []netlink.Message
	end    time.Time
	// checkpoints are by the names of their chains.
	checkpoints map[string]Checkpoint
	// baseline is from before any packet that is yet to be read.
	baseline Snapshot
}

// Start begins a trace that lasts for the duration. It must be stopped.
func Start(ctx context.Context, selector Selector, duration time.Duration) (*Tracer, error) {
	events, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTRACE - 1)})
	if err != nil {
		return nil, err
	}
	_ = events.SetReadBuffer(bufferSize) // the usual size holds several packets' reports
	t := &Tracer{Selector: selector, events: events, checkpoints: map[string]Checkpoint{}, baseline: TakeSnapshot(ctx)}
	if err := t.writeTable(duration + replyTime); err != nil {
		return nil, errors.Join(err, t.Stop())
	}
	t.end = time.Now().Add(duration)
	return t, nil
}

// Stop removes the trace's rules.
func (t *Tracer) Stop() error {
	defer t.conn.Close()
	err := RemoveLeftover(&t.conn, t.table)
	if netfilter.Absent(err) {
		err = nil // a firewall reload took it
	}
	return errors.Join(err, t.events.Close())
}

// Next returns the next connection, or nil when the trace's time is up.
func (t *Tracer) Next(ctx context.Context) (*Connection, error) {
	for {
		c, err := t.await(ctx)
		if c != nil {
			err = t.follow(ctx, c)
		}
		if !errors.Is(err, unix.ENOBUFS) { // else reports were lost, and the packet would seem to vanish
			return c, err
		}
	}
}

// await reads until a request starts.
func (t *Tracer) await(ctx context.Context) (*Connection, error) {
	latest, pause := t.baseline, tick
	for time.Now().Before(t.end) {
		e, ok, err := t.read(ctx, pause)
		switch {
		case err != nil:
			return nil, err
		case !ok:
			// No packet came since the latest snapshot, so that one is from before the next.
			began := time.Now()
			t.baseline, latest = latest, TakeSnapshot(ctx)
			pause = max(tick, 4*time.Since(began))
		case e.ours && e.Handle != 0 && t.opens(e):
			c := &Connection{sources: []netip.AddrPort{e.Source}, byID: map[uint64]*Packet{}}
			c.record(e)
			return c, nil
		}
	}
	return nil, nil
}

// opens tells a request from a later packet of an earlier one, and from a later part of its way.
func (t *Tracer) opens(e Event) bool {
	watched := e.Dest.Port() == t.Port.Number && slices.Contains(t.Addresses, e.Dest.Addr())
	return watched && !e.followUp && e.Stage == First
}

// follow reads until nothing more is to be expected of the connection.
func (t *Tracer) follow(ctx context.Context, c *Connection) error {
	c.before = t.baseline
	for latest := time.Now(); ; {
		e, ok, err := t.read(ctx, tick)
		switch {
		case err != nil:
			return err
		case ok && c.record(e):
			latest, c.after = time.Now(), nil
			continue
		case ok && time.Since(latest) < 2*replyTime:
			continue // other packets' reports may be ahead of ours
		case c.after == nil:
			c.after = TakeSnapshot(ctx)
		}
		if time.Since(latest) >= t.patience(c) {
			return nil
		}
	}
}

// patience is how long after its latest report a connection may have another.
func (t *Tracer) patience(c *Connection) time.Duration {
	latest := &c.Request
	if c.Confirmation.Seen() {
		latest = &c.Confirmation
	} else if c.Reply.Seen() {
		latest = &c.Reply
	}
	switch {
	case latest.Dropped, c.Request.Delivered():
		return 0
	case !latest.Left() && !latest.Delivered():
		return hookTime
	case latest == &c.Confirmation, latest == &c.Reply && t.Port.Protocol != hostport.TCP:
		return 0
	case t.Port.Protocol == hostport.UDP:
		return datagramReplyTime
	}
	return replyTime
}

// read returns the next event; ok is false if none came in time. It polls,
// because a Go deadline that has passed hides events that are already queued.
func (t *Tracer) read(ctx context.Context, wait time.Duration) (e Event, ok bool, err error) {
	socket, err := t.events.SyscallConn()
	for len(t.queued) == 0 && err == nil {
		ready := 0
		err = socket.Control(func(fd uintptr) {
			ready, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(wait.Milliseconds()))
		})
		if ready == 0 {
			break
		}
		if ready > 0 { // else a signal came
			t.queued, err = t.events.Receive()
		}
	}
	if ok = len(t.queued) > 0; ok {
		e, t.queued = parseEvent(t.queued[0]), t.queued[1:]
		e.ours, e.Checkpoint = e.Table == t.table, t.checkpoints[e.Chain]
	}
	return e, ok, cmp.Or(err, ctx.Err())
}
