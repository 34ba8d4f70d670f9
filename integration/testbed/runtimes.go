package testbed

import (
	"os"

	"golang.org/x/sys/unix"
)

// WritableSystem lets a story lay out a runtime in /etc, /usr/lib and /usr/local/bin.
// The first two become folders of links to their entries, because an overlay
// cannot be mounted in every user namespace.
func (n *Node) WritableSystem() {
	n.Helper()
	n.Sh(`for dir in /etc /usr/lib; do
			real=/run/testbed/real$dir
			mkdir -p $real $real.links; mount --rbind $dir $real
			find $real -mindepth 1 -maxdepth 1 -type l -exec cp -Pt $real.links {} + -o -exec ln -st $real.links {} +
			(cd $real.links; rm -f cni containerd containers nerdctl rancher systemd)
			mount --bind $real.links $dir
		done
		mount -t tmpfs -o mode=755 tmpfs /usr/local/bin`)
}

// hideRuntimes keeps the commands from finding a runtime that the machine itself has.
func (n *Node) hideRuntimes() {
	cover := func(source, fileSystem string, flags uintptr, paths ...string) {
		for _, path := range paths {
			if _, err := os.Stat(path); err == nil {
				n.Must(unix.Mount(source, path, fileSystem, flags, ""))
			}
		}
	}
	cover("tmpfs", "tmpfs", 0, "/etc/containerd", "/etc/containers", "/etc/nerdctl", "/etc/rancher", "/usr/share/containers",
		"/usr/lib/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/local/libexec/cni")
	for _, dir := range []string{"/usr/bin", "/usr/local/bin"} {
		cover("/dev/null", "", unix.MS_BIND, dir+"/containerd", dir+"/podman", dir+"/nerdctl")
	}
}
