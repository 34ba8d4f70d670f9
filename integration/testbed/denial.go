package testbed

import (
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Denial is a system call that fails, as it does on a kernel without some feature.
type Denial struct {
	call uint32
	// arguments are the values, by position, that the call must have.
	arguments map[uint32]uint32
	errno     unix.Errno
	// unlisted also takes nfnetlink out of /proc/net/netlink.
	unlisted bool
}

// The denials.
var (
	// NoNftables is a kernel without nfnetlink, and so without nf_tables.
	NoNftables = Denial{unix.SYS_SOCKET, map[uint32]uint32{0: unix.AF_NETLINK, 2: unix.NETLINK_NETFILTER}, unix.EPROTONOSUPPORT, true}
	// NoIPv6 is a kernel that was booted without it.
	NoIPv6 = Denial{unix.SYS_SOCKET, map[uint32]uint32{0: unix.AF_INET6}, unix.EAFNOSUPPORT, false}
	// NoMemoryForLegacy is a kernel that cannot allocate the copy of a legacy table.
	NoMemoryForLegacy = Denial{unix.SYS_GETSOCKOPT, map[uint32]uint32{1: unix.SOL_IP, 2: 65}, unix.ENOMEM, false}
	// NoUnshare is a container runtime's default seccomp profile.
	NoUnshare = Denial{unix.SYS_UNSHARE, nil, unix.EPERM, false}
)

// Failing is the same call failing with another error, on a kernel that has the feature.
func (d Denial) Failing(errno unix.Errno) Denial {
	d.errno, d.unlisted = errno, false
	return d
}

// unlistNfnetlink mounts a link over the link /proc/net, since each process has files of its own behind that.
func (n *Node) unlistNfnetlink() (undo func()) {
	const dir = "/run/testbed/net"
	n.Sh(`rm -rf ` + dir + `{,.link}; mkdir ` + dir + `; ln -s ` + dir + `{,.link}; cd ` + dir + `
		for name in $(ls /proc/self/net); do ln -s /proc/self/net/$name; done
		rm netlink; awk '$2 != 12' /proc/self/net/netlink >netlink`)
	link, err := unix.OpenTree(unix.AT_FDCWD, dir+".link", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_SYMLINK_NOFOLLOW)
	n.Must(err)
	defer unix.Close(link)
	n.Must(unix.MoveMount(link, "", unix.AT_FDCWD, "/proc/net", unix.MOVE_MOUNT_F_EMPTY_PATH))
	return func() { n.Must(unix.Unmount("/proc/net", unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)) }
}

// Denying calls f on a thread with a seccomp filter, which the programs that it starts inherit.
func (n *Node) Denying(denial Denial, f func()) {
	if denial.unlisted {
		defer n.unlistNfnetlink()()
	}
	var filter []unix.SockFilter
	require := func(offset, value uint32) {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset},
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jt: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	}
	require(0, denial.call) // the offsets are those of struct seccomp_data, little-endian
	for position, value := range denial.arguments {
		require(16+8*position, value)
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(denial.errno)})

	var thread sync.WaitGroup
	thread.Go(func() {
		runtime.LockOSThread() // for good, so that nothing else meets the filter
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			n.Errorf("seccomp: %v", errno)
			return
		}
		f()
	})
	thread.Wait()
}
