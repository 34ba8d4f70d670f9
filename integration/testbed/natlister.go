package testbed

import (
	"errors"
	"os"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// NATLister is ListNAT of all stores for a test that asks thousands of times. A listing takes
// a program, which costs as much as a call, so it lists only the tables that may have changed.
type NATLister struct {
	node           *Node
	conn           *netlink.Conn
	tables         []listedTable
	lastGeneration string
}

type listedTable struct {
	store  Store
	family ipFamily
	// version is empty while there is no such table.
	version string
	listing NATListing
}

// NewNATLister returns one for the node's own network namespace.
func (n *Node) NewNATLister() *NATLister {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	n.Must(err)
	n.Cleanup(func() { conn.Close() })
	l := &NATLister{node: n, conn: conn}
	for _, store := range Stores {
		for _, family := range ipFamilies {
			l.tables = append(l.tables, listedTable{store: store, family: family})
		}
	}
	return l
}

// List must not run beside a call.
func (l *NATLister) List() (all NATListing) {
	generation := l.generation()
	for i := range l.tables {
		table := &l.tables[i]
		if table.store == Legacy || generation != l.lastGeneration {
			l.refresh(table)
		}
		all.Forwards = append(all.Forwards, table.listing.Forwards...)
		all.Traces = append(all.Traces, table.listing.Traces...)
		all.Doubled = append(all.Doubled, table.listing.Doubled...)
	}
	l.lastGeneration = generation
	return all
}

func (l *NATLister) refresh(table *listedTable) {
	version := l.version(table.store, table.family)
	if version == table.version && table.store != Legacy {
		return
	}
	table.version, table.listing = version, NATListing{}
	if version != "" {
		table.listing.read(l.node, table.store, table.family)
	}
}

// version changes with any of the table's chains or rules. Of a legacy table it says only whether there is one.
func (l *NATLister) version(store Store, family ipFamily) string {
	if store == Legacy {
		names, err := os.ReadFile("/proc/net/" + family.name + "_tables_names")
		if !errors.Is(err, os.ErrNotExist) {
			l.node.Must(err)
		}
		if strings.Contains(string(names), "nat") {
			return "nat"
		}
		return ""
	}
	table := "nat"
	if store == Nftables {
		table = "cni_hostport"
	}
	// The kernel never gives a table's handle to another, nor a chain's or a rule's to another in that table.
	version := l.handles(family, table, unix.NFT_MSG_GETTABLE, nftaTableHandle)
	if version == "" {
		return ""
	}
	version += l.handles(family, table, unix.NFT_MSG_GETCHAIN, unix.NFTA_CHAIN_HANDLE)
	return version + l.handles(family, table, unix.NFT_MSG_GETRULE, unix.NFTA_RULE_HANDLE)
}

const (
	// nftaTable is the attribute that names the table, in tables, chains and rules alike.
	nftaTable       = 1
	nftaTableHandle = 4
)

// generation changes with every commit to nf_tables.
func (l *NATLister) generation() string {
	return string(l.ask(unix.NFT_MSG_GETGEN, 0, unix.NFPROTO_UNSPEC, nil)[0][unix.NFTA_GEN_ID])
}

// handles joins those of the table's objects of one kind.
func (l *NATLister) handles(family ipFamily, table string, request netlink.HeaderType, attribute uint16) string {
	var joined []byte
	filter := []netlink.Attribute{{Type: nftaTable, Data: append([]byte(table), 0)}} // only a dump of rules heeds it
	for _, object := range l.ask(request, netlink.Dump, family.number, filter) {
		if unix.ByteSliceToString(object[nftaTable]) == table {
			joined = append(joined, object[attribute]...)
		}
	}
	return string(joined)
}

// attributes are a reply's, by type.
type attributes map[uint16][]byte

func (l *NATLister) ask(
	request netlink.HeaderType, flags netlink.HeaderFlags, family byte, filter []netlink.Attribute,
) []attributes {
	header := []byte{family, unix.NFNETLINK_V0, 0, 0}
	body, err := netlink.MarshalAttributes(filter)
	l.node.Must(err)
	replies, err := l.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | request, Flags: netlink.Request | flags},
		Data:   append(header, body...),
	})
	l.node.Must(err)
	objects := make([]attributes, len(replies))
	for i, reply := range replies {
		list, err := netlink.UnmarshalAttributes(reply.Data[len(header):])
		l.node.Must(err)
		objects[i] = attributes{}
		for _, a := range list {
			objects[i][a.Type] = a.Data
		}
	}
	return objects
}
