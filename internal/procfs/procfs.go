// Package procfs reads the kernel's one-line files.
package procfs

import (
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"
)

// Read returns a file of up to 512 bytes, without the space around it.
//
// os.ReadFile would hand each of these files to the network poller and wake
// another thread, which costs more than the rest of the read.
func Read(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	var text [512]byte
	size, err := unix.Read(fd, text[:])
	if err != nil {
		return "", &fs.PathError{Op: "read", Path: path, Err: err}
	}
	return strings.TrimSpace(string(text[:size])), nil
}
