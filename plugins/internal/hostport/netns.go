package hostport

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

// NetnsIdentity is how ADD saw a pod.
type NetnsIdentity struct {
	NodeIdentity
	// Netns is the pod's namespace's path, with no link above its last part.
	Netns string `json:"netns"`
	// NetnsInode is zero if there was no namespace at that path.
	NetnsInode uint64 `json:"netnsInode"`
	// MountNamespace is the inode of the one in which the path was seen.
	MountNamespace uint64 `json:"mountNamespace"`
	// Folder is the folder that held the path.
	Folder FileID `json:"folder"`
	// Links are the node's own interfaces that served the pod.
	Links []string `json:"links,omitempty"`
	// Link is nil if ADD found no interface with the pod's address.
	Link *PodLink `json:"link,omitempty"`
}

// FileID tells a file from every other.
type FileID struct {
	Device uint64 `json:"device"`
	Inode  uint64 `json:"inode"`
}

func identify(path string) (FileID, error) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return FileID{uint64(stat.Dev), stat.Ino}, err //nolint:unconvert // it has 32 bits on MIPS
}

// namespaceAt returns zero for a file that is no namespace.
func namespaceAt(path string) (inode uint64, err error) {
	file, err := identify(path)
	if err != nil {
		return 0, err
	}
	if own, _ := identify("/proc/self/ns/net"); own.Device != file.Device {
		return 0, nil
	}
	return file.Inode, nil
}

// LinkExists reports whether the node has an interface of that name.
func LinkExists(name string) bool {
	_, err := os.Stat(filepath.Join("/proc/sys/net/ipv4/conf", name))
	return err == nil
}

// ObserveNetns notes a pod's namespace, and those of the links that exist.
func ObserveNetns(netns string, links []string) NetnsIdentity {
	s := NetnsIdentity{NodeIdentity: ThisNode(), Netns: netns}
	s.Links = slices.DeleteFunc(slices.Clone(links), func(name string) bool { return !LinkExists(name) })
	s.MountNamespace, _ = namespaceAt("/proc/self/ns/mnt")
	if folder, err := filepath.EvalSymlinks(filepath.Dir(netns)); err == nil && filepath.IsAbs(folder) {
		s.Netns = filepath.Join(folder, filepath.Base(netns))
		s.Folder, _ = identify(folder)
		s.NetnsInode, _ = namespaceAt(s.Netns)
	}
	return s
}

// livenessByPath looks for the namespace here, on the host, and wherever else a process shares
// the mount namespace that ADD ran in.
func (s NetnsIdentity) livenessByPath(host mountns.Namespace) Liveness {
	if s.NetnsInode == 0 {
		return Liveness{Unknown, "ADD saw no namespace at " + s.Netns}
	}
	life := s.lookFrom("/", s.ranIn("self"))
	if life == Unknown && host != mountns.Here() {
		life = s.lookFrom(host.Dir(), false)
	}
	if life == Unknown {
		life = s.lookFromOtherProcess()
	}
	switch life {
	case Dead:
		return Liveness{Dead, "its namespace " + s.Netns + " is gone"}
	case Unknown:
		return Liveness{Unknown, s.Netns + " cannot be seen as ADD saw it"}
	}
	for _, link := range s.Links {
		if !LinkExists(link) {
			return Liveness{Unknown, "its namespace exists, but its interface " + link + " is gone"}
		}
	}
	return Liveness{Alive, "its namespace " + s.Netns + " exists"}
}

func (s NetnsIdentity) ranIn(process string) bool {
	inode, _ := namespaceAt("/proc/" + process + "/ns/mnt")
	return inode != 0 && inode == s.MountNamespace
}

func (s NetnsIdentity) lookFromOtherProcess() Life {
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		if pid, err := strconv.Atoi(process.Name()); err == nil && s.ranIn(process.Name()) {
			life := s.lookFrom(mountns.OfProcess(pid).Dir(), true)
			if s.ranIn(process.Name()) { // else the path vanished because the process ended
				return life
			}
		}
	}
	return Unknown
}

// lookFrom looks for the path below a root. A missing path is proof only if the
// place is the one that ADD looked at: the same folder, or the same file system
// in the same mount namespace. The namespace's number alone will not do, since
// the kernel hands those out again.
func (s NetnsIdentity) lookFrom(root string, sameNamespace bool) Life {
	path := filepath.Join(root, s.Netns)
	inode, err := namespaceAt(path)
	if inode == s.NetnsInode {
		return Alive
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return Unknown
	}
	folder := nearestFolder(path)
	switch {
	case sameNamespace && folder.Device == s.Folder.Device:
		return Dead
	case folder == s.Folder && (err != nil || inode != 0):
		return Dead // a plain file could be the mount point of a mount that did not reach here
	}
	return Unknown
}

func nearestFolder(path string) FileID {
	for {
		path = filepath.Dir(path)
		if folder, err := identify(path); err == nil || path == "/" {
			return folder
		}
	}
}
