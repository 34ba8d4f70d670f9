package netfilter

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
)

// Socket options and struct sizes of linux/netfilter_ipv4/ip_tables.h.
const (
	getInfo    = 64
	getEntries = 65
	nameLength = 32
	infoLength = 84
)

// alignLikeCounters rounds an offset up as C does for the 64-bit counters in an
// entry. Go's own alignment is no guide, since it differs from C's on arm.
func alignLikeCounters(offset int) int {
	if runtime.GOARCH == "386" {
		return offset
	}
	return (offset + 7) &^ 7
}

var hookNames = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// LegacyTables lists the legacy tables that exist in this network namespace.
func LegacyTables(family Family) ([]string, error) {
	file := family.Keyword() + "_tables_names"
	names, err := os.ReadFile("/proc/thread-self/net/" + file) // the thread may be in a pod
	if err != nil && lacksProcFile(file) {
		return nil, nil // the module is not loaded
	}
	return strings.Fields(string(names)), err
}

// Legacy takes a snapshot of a legacy table. Asking for a table creates it, so
// this asks only for one that exists, or if the list of them is unreadable.
func Legacy(ctx context.Context, family Family, name string) (Table, error) {
	names, listErr := LegacyTables(family)
	if listErr == nil && !slices.Contains(names, name) {
		return legacyTable{}, nil
	}
	var header, entries info
	var err error
	for range retry.Attempts(ctx) {
		// EAGAIN means that the table changed its size between the two calls.
		if header, entries, err = fetchLegacy(family, name); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	switch {
	case listErr != nil && lacksLegacyTable(family, err, listErr):
		return legacyTable{}, nil
	case err != nil:
		return nil, classify(fmt.Errorf("reading the legacy %s table: %w", name, err))
	}
	return indexLegacy(family, header, entries)
}

// lacksLegacyTable judges a failed read when the list of tables is unreadable too.
func lacksLegacyTable(family Family, err, listErr error) bool {
	if failure, ok := errors.AsType[*os.SyscallError](err); ok && failure.Syscall == "socket" {
		return family == IPv6 && errors.Is(err, unix.EAFNOSUPPORT) && lacksProcFile("if_inet6")
	}
	// A list that exists, though it is not ours to read, shows that the module is loaded.
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOPROTOOPT) && errors.Is(listErr, fs.ErrNotExist)
}

// lacksProcFile reports whether /proc/net is there, and does not have the file.
func lacksProcFile(name string) bool {
	if _, err := os.Stat("/proc/net/" + name); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err := os.Stat("/proc/net/dev")
	return err == nil
}

// legacyHeader reads a table's struct ipt_getinfo.
func legacyHeader(family Family, name string) (info, error) {
	header := make(info, infoLength)
	copy(header[:nameLength-1], name)
	return header, legacyOption(family, getInfo, header)
}

func fetchLegacy(family Family, name string) (header, entries info, err error) {
	if header, err = legacyHeader(family, name); err != nil {
		return nil, nil, err
	}
	size := header.u32(infoLength - 4)
	entriesOffset := alignLikeCounters(nameLength + 4)
	entries = make(info, entriesOffset+int(size))
	copy(entries, header[:nameLength])
	binary.NativeEndian.PutUint32(entries[nameLength:], size)
	return header, entries[entriesOffset:], legacyOption(family, getEntries, entries)
}

// legacyOption is getsockopt with a buffer that is both question and answer.
func legacyOption(family Family, option uintptr, buffer []byte) error {
	// A datagram socket reaches the same code as iptables' raw one, without CAP_NET_RAW.
	fd, err := unix.Socket(int(family), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	level, length := uintptr(unix.SOL_IP), uint32(len(buffer))
	if family == IPv6 {
		level = unix.SOL_IPV6
	}
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), level, option,
		uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&length)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// legacyTable is one block of entries. A user's chain starts with an ERROR entry
// that holds its name, every chain ends with its policy, and a jump is an offset.
type legacyTable struct {
	family  Family
	entries info
	chains  map[string]span
	starts  map[int]string
	jumps   map[int]int
}

// span is the offsets of a chain's first rule and of its policy.
type span struct{ start, policy int }

func indexLegacy(family Family, header, entries info) (Table, error) {
	t := legacyTable{family, entries, map[string]span{}, map[int]string{}, map[int]int{}}
	for hook, name := range hookNames {
		if header.u32(nameLength)&(1<<hook) != 0 {
			t.starts[int(header.u32(nameLength+4+4*hook))] = name
		}
	}
	var current string
	var within span
	for offset := 0; offset < len(entries); {
		e := t.entry(offset)
		if len(e.info) == 0 {
			return nil, fmt.Errorf("the legacy table's entry at offset %d cannot be decoded", offset)
		}
		if name, ok := t.starts[offset]; ok {
			if current != "" {
				t.chains[current] = within
			}
			current, within.start = name, offset
		}
		next := offset + len(e.info)
		if name, ok := e.chainHead(); ok {
			t.starts[next] = name
		} else {
			within.policy = offset
			if verdict, ok := e.verdict(); ok && verdict >= 0 {
				t.jumps[verdict]++
			}
		}
		offset = next
	}
	if current != "" {
		t.chains[current] = within
	}
	return t, nil
}

func (t legacyTable) Has(chain string) (bool, error) {
	_, ok := t.chains[chain]
	return ok, nil
}

func (t legacyTable) Chain(_ context.Context, name string) (*Chain, error) {
	within, ok := t.chains[name]
	if !ok {
		return nil, nil
	}
	chain := &Chain{References: t.jumps[within.start]}
	for offset := within.start; offset < within.policy; {
		e := t.entry(offset)
		chain.Rules = append(chain.Rules, e.rule(t.starts))
		offset += len(e.info)
	}
	return chain, nil
}

func (t legacyTable) Names(context.Context) ([]string, error) {
	return slices.Sorted(maps.Keys(t.chains)), nil
}

func (t legacyTable) HasRules() (bool, error) {
	for _, within := range t.chains {
		if within.start < within.policy {
			return true, nil
		}
	}
	return false, nil
}

func (t legacyTable) DropsByDefault(chain string) (bool, error) {
	within, ok := t.chains[chain]
	return ok && t.entry(within.policy).rule(nil).Target == Drop, nil
}
