package pod

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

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

// livenessByPath looks for the namespace here and on the host.
func (id Identity) livenessByPath(host mountns.Namespace) Liveness {
	if id.NetnsInode == 0 {
		return Liveness{Unknown, "ADD saw no namespace at " + id.Netns}
	}
	mounts, _ := namespaceAt("/proc/self/ns/mnt")
	life := id.lookFrom("/", mounts == id.MountNamespace)
	if life == Unknown && host != mountns.Here() {
		life = id.lookFrom(host.Dir(), false)
	}
	switch life {
	case Dead:
		return Liveness{Dead, "its namespace " + id.Netns + " is gone"}
	case Unknown:
		return Liveness{Unknown, id.Netns + " cannot be seen as ADD saw it"}
	}
	for _, link := range id.Links {
		if !LinkExists(link) {
			return Liveness{Unknown, "its namespace exists, but its interface " + link + " is gone"}
		}
	}
	return Liveness{Alive, "its namespace " + id.Netns + " exists"}
}

// lookFrom looks for the path below a root. A missing path is proof only if the
// place is the one that ADD looked at: the same folder, or the same file system
// in the same mount namespace. The namespace's number alone will not do, since
// the kernel hands those out again.
func (id Identity) lookFrom(root string, sameNamespace bool) Life {
	path := filepath.Join(root, id.Netns)
	inode, err := namespaceAt(path)
	if inode == id.NetnsInode {
		return Alive
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return Unknown
	}
	folder := nearestFolder(path)
	switch {
	case sameNamespace && folder.Device == id.Folder.Device:
		return Dead
	case folder == id.Folder && (err != nil || inode != 0):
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

// IsNamespace reports whether a namespace is at the path.
func IsNamespace(path string) bool {
	inode, _ := namespaceAt(path)
	return inode != 0
}
