package trace

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// tablePrefix is followed by the time at which the trace expires, in nanoseconds.
const tablePrefix = "portmap_shim_trace_"

// table is the trace's own table.
type table struct {
	*nftables.Table
	conn *nftables.Conn
}

// createTable ties the table to its socket, so that the kernel removes it however
// this process ends. Before Linux 5.12 a table can have no owner.
func createTable(expiry time.Time) (table, error) {
	var socket *netlink.Conn
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		socket = c
		return c.SetReadBuffer(bufferSize)
	}))
	if err != nil {
		return table{}, err
	}
	t := table{&nftables.Table{Family: nftables.TableFamilyINet, Name: fmt.Sprint(tablePrefix, expiry.UnixNano())}, conn}
	if createOwned(socket, t.Name) != nil {
		conn.CreateTable(t.Table)
		err = conn.Flush()
	}
	if err != nil {
		return table{}, errors.Join(err, conn.CloseLasting())
	}
	return t, nil
}

// createOwned frames its own batch because google/nftables sends no table flags.
func createOwned(socket *netlink.Conn, name string) error {
	const owner = 2 // NFT_TABLE_F_OWNER
	delimiter := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}
	}
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{netfilter.Text(unix.NFTA_TABLE_NAME, name), netfilter.Uint32(unix.NFTA_TABLE_FLAGS, owner)})
	if err != nil {
		return err
	}
	create := netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Excl},
		Data:   append([]byte{unix.NFPROTO_INET, 0, 0, 0}, attributes...),
	}
	if _, err := socket.SendMessages([]netlink.Message{delimiter(unix.NFNL_MSG_BATCH_BEGIN), create, delimiter(unix.NFNL_MSG_BATCH_END)}); err != nil {
		return err
	}
	_, err = socket.Receive()
	return err
}

func (t table) remove() error {
	t.conn.DelTable(t.Table)
	err := t.conn.Flush()
	if errors.Is(err, unix.ENOENT) {
		err = nil // a firewall reload took it
	}
	return errors.Join(err, t.conn.CloseLasting())
}

// Leftovers names the tables of traces that have expired. Only a trace that was
// killed on a kernel older than 5.12 leaves one, and by then it matches nothing.
func Leftovers(conn *netfilter.Conn) (names []string, err error) {
	err = conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETTABLE, netfilter.Inet), func(item netfilter.Attributes, _ bool) bool {
		name := item.Get(unix.NFTA_TABLE_NAME).Text()
		digits, ours := strings.CutPrefix(name, tablePrefix)
		expiry, err := strconv.ParseInt(digits, 10, 64)
		if ours && err == nil && expiry < time.Now().UnixNano() && item.Get(unix.NFTA_TABLE_FLAGS).Number() == 0 {
			names = append(names, name)
		}
		return true
	})
	if netfilter.Absent(err) {
		return nil, nil
	}
	return names, err
}

// RemoveLeftover removes a table that Leftovers named.
func RemoveLeftover(conn *netfilter.Conn, name string) error {
	return conn.Commit([]netfilter.Message{
		netfilter.Nftables(unix.NFT_MSG_DELTABLE, netfilter.Inet, netfilter.Text(unix.NFTA_TABLE_NAME, name)),
	})
}
