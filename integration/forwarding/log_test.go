package forwarding

import (
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// hang mounts a file system that nobody serves, so that every access blocks, as on a dead NFS server.
func hang(n *Node, folder string) {
	n.Helper()
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	n.Must(err)
	n.Cleanup(func() { unix.Close(fd) })
	n.Must(unix.Mount("hung", folder, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fd)))
}

// expectEveryVerbToWork gives DEL so much time that the story would end first if it hung.
func expectEveryVerbToWork(n *Node, options ...Option) {
	n.Helper()
	web := n.Pod("web")
	// The second mapping has no effect, which is a warning.
	request := and(options, Config(`"logLevel": "debug", "teardownTimeout": "1h"`), Map(8080, 80), Map(8081, 80).On("::1"))
	n.Add(web, request...)
	n.Client.Expect(TCP(8080), "web:80")
	n.Call(Check, web, request...).OK()
	n.Call(Status, nil, options...).OK()
	n.Del(web, request...)
	expectGone(n, web)
}

func TestAHungLogDiskFailsNoCall(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		hang(n, "/var/log")
		expectEveryVerbToWork(n)
	})
}

func TestAHungDiskUnderLogFileFailsNoCall(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		hang(n, "/opt")
		expectEveryVerbToWork(n, Config(`"logFile": "/opt/logs/ports.log"`))
	})
}

func TestAStderrThatNobodyReadsFailsNoCall(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		n.Must(unix.Mkfifo("/run/full", 0o600))
		fd, err := unix.Open("/run/full", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		n.Must(err)
		defer unix.Close(fd)
		for err == nil {
			_, err = unix.Write(fd, make([]byte, 4096))
		}
		expectEveryVerbToWork(n, Via("sh", "-c", `exec "$@" 2>/run/full`, "-"))
	})
}
