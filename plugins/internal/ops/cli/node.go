package cli

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// checkNodeIsVisible fails in a container that has the node's network without its files, or its files
// without its network. There every pod would look unknown, or every rule missing.
//
// It compares two views of the pods: their links in this network namespace, and their namespaces among
// the host's files and processes. `--host-root /` vouches for this place.
func (a *app) checkNodeIsVisible() error {
	hasPodLinks := hasPodLinks()
	return config.Settings{HostRoot: a.HostRoot}.Host().Do(func() error {
		switch {
		case a.HostRoot == "/":
		case hasPodLinks && !hasNetnsFiles() && !a.seesOtherNetworks():
			return errors.New("cannot see the node: this place has its network, but none of its pods' namespaces, " +
				"so nothing was done; mount the node's / here, and name that folder with --host-root")
		case !hasPodLinks && isInOtherNetwork("/proc/1") && sharesUsersWithInit():
			return errors.New("cannot see the node: this is another network namespace than the node's, " +
				"so nothing was done; run this in the node's, as a pod with hostNetwork does")
		}
		return nil
	})
}

// hasPodLinks looks for a veth into another namespace. One that is on a subnet is the uplink
// of a node that is itself a container, as under kind.
func hasPodLinks() bool {
	links, _ := netlink.LinkList()
	addresses, _ := netlink.AddrList(nil, netlink.FAMILY_ALL)
	isUplink := map[int]bool{}
	for _, address := range addresses {
		if ones, bits := address.Mask.Size(); ones < bits && address.IP.IsGlobalUnicast() {
			isUplink[address.LinkIndex] = true
		}
	}
	return slices.ContainsFunc(links, func(link netlink.Link) bool {
		return link.Type() == "veth" && link.Attrs().NetNsID >= 0 && !isUplink[link.Attrs().Index]
	})
}

// hasNetnsFiles looks where containerd and podman, Docker, and rootless podman keep their pods' namespaces.
func hasNetnsFiles() bool {
	return slices.ContainsFunc([]string{"/run", "/run/docker", "/run/user/*"}, func(folder string) bool {
		files, _ := filepath.Glob(folder + "/netns/*")
		return files != nil
	})
}

// seesOtherNetworks goes by processes only where the files are theirs too, which hostPID alone does not give.
func (a *app) seesOtherNetworks() bool {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	sharesRoot := layout.SameDir("/proc/1/root", "/")
	return (sharesRoot || a.HostRoot != "") && slices.ContainsFunc(processes, isInOtherNetwork)
}

// sharesUsersWithInit is false under a rootless runtime, whose node is its own network namespace and not PID 1's.
func sharesUsersWithInit() bool {
	theirs, _ := os.ReadFile("/proc/1/uid_map")
	ours, _ := os.ReadFile("/proc/self/uid_map")
	return bytes.Equal(theirs, ours)
}

// isInOtherNetwork compares a file that each namespace has its own of. ns/net would need CAP_SYS_PTRACE.
func isInOtherNetwork(process string) bool {
	theirs, theirErr := os.Stat(process + "/net/dev")
	ours, ourErr := os.Stat("/proc/thread-self/net/dev")
	return theirErr == nil && ourErr == nil && !os.SameFile(theirs, ours)
}
