//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// newRoot is where the node's root is put together.
const newRoot = "/opt"

// Of the machine, only its programs and the checkout come along, read-only. All
// the rest is one file system, /run included, so a pod that mounts / read-only
// can write nowhere by accident.
const rootScript = `
mount -t tmpfs -o mode=755 root ` + newRoot + `; cd ` + newRoot + `
mkdir -p usr etc dev/shm proc sys run/testbed run/netns var/lib var/log old
mkdir -m 1777 tmp var/tmp
ln -s /run var/run
cp -a /bin /sbin /lib* .
cp -a /etc/{passwd,group,protocols,ld.so.cache,alternatives} etc
cp -a /dev/{null,zero,full,random,urandom,tty} dev
ln -s /proc/self/fd dev/fd
echo '127.0.0.1 localhost' >etc/hosts
touch etc/resolv.conf
for dir in usr run/testbed run/netns; do mount --rbind /$dir $dir; done
mount -t sysfs -o ro sysfs sys
mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
mount -t tmpfs cgroups .` + cgroupRoot

// leaveMachine moves the node to a root of its own, in which a runtime can reach
// neither the machine's files, nor its sysctls, nor its cgroups.
func leaveMachine(n *testbed.Node) {
	n.Helper()
	n.Sh(rootScript)
	for _, dir := range []string{"/usr", testbed.CheckoutDir, testbed.ProductDir, testbed.PeerDir} {
		n.Must(unix.MountSetattr(unix.AT_FDCWD, newRoot+dir, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
	}
	all, err := hierarchies()
	n.Must(err)
	for _, h := range all {
		kind := "cgroup2"
		if h.controllers != "" {
			kind = "cgroup -o " + h.controllers
		}
		n.Sh(fmt.Sprintf("mount --mkdir -t %s cgroup %s", kind, newRoot+h.mountPoint))
	}
	n.Must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	n.Must(unix.PivotRoot(newRoot, newRoot+"/old"))
	n.Must(os.Chdir("/"))
	n.Must(unix.Unmount("/old", unix.MNT_DETACH))
	// As systemd does. They were private until now, so the machine is no peer.
	n.Must(unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""))
}

// addPackages makes fetched packages look installed, and /usr writable. What is
// written there goes to the node's own root.
func (h host) addPackages(names ...string) {
	h.Helper()
	layers := ""
	for _, name := range names {
		layers += h.fetched(name) + "/usr:"
	}
	h.Sh(`mkdir -p /var/overlay/{upper,work}
		mount -t overlay overlay -o lowerdir=` + layers + `/usr,upperdir=/var/overlay/upper,workdir=/var/overlay/work /usr`)
	for _, name := range names {
		h.Sh(`cd ` + h.fetched(name) + `; for dir in etc lib; do [ ! -d $dir ] || cp -a $dir/. /$dir/; done`)
	}
	// The overlay shows the machine's /usr/sbin, in which Debian's alternatives choose the mode.
	h.Sh(`mode=` + strings.TrimPrefix(string(h.Store), "iptables-") + `
		for name in ip{,6}tables{,-save,-restore}; do ln -sf /usr/sbin/${name/tables/tables-$mode} /etc/alternatives/$name; done`)
}
