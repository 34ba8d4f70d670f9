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
			(cd $real.links; rm -f cni containerd containers crio k0s nerdctl nomad.d rancher systemd)
			mount --bind $real.links $dir
		done
		mount -t tmpfs -o mode=755 tmpfs /usr/local/bin`)
}

// hideRuntimes keeps the commands from finding a runtime that the machine itself has, and from installing in its folders.
func (n *Node) hideRuntimes() {
	for _, dir := range []string{
		"/etc/containerd", "/etc/containers", "/etc/crio", "/etc/k0s", "/etc/nerdctl", "/etc/nomad.d", "/etc/rancher",
		"/usr/share/containers", "/var/snap", "/home/kubernetes",
		"/usr/lib/cni", "/usr/libexec/cni", "/usr/local/lib/cni", "/usr/local/libexec/cni",
	} {
		if _, err := os.Stat(dir); err == nil {
			n.Must(unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
		}
	}
}
