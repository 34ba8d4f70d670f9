// Package matrix runs stories on the systems that users have: Debian's kernels
// in qemu, Debian's releases of iptables, and other architectures. The stories
// are in the packages below this one. Run it with `make matrix`.
package matrix
