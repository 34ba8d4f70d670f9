package netfilter

import (
	"encoding/binary"
	"os"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// socket carries the netlink library's messages. The library's own socket hides the
// flags of a dump's last message, and has the poller wake a thread for every answer.
type socket struct {
	fd     int
	buffer []byte
}

func dial(bufferSize int) (*socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	// Keep the first failure of a batch readable, however large or many they are.
	_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
	_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_NO_ENOBUFS, 1)
	// A user namespace may not force the size. It gets net.core.wmem_max, and a larger batch fails.
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 1<<29) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<29)
	}
	return &socket{fd, make([]byte, bufferSize)}, nil
}

func (s *socket) send(messages []netlink.Message) error {
	var packet []byte
	for _, message := range messages {
		message.Header.Length = uint32(unix.NLMSG_HDRLEN + len(message.Data))
		encoded, err := message.MarshalBinary()
		if err != nil {
			return err
		}
		packet = append(packet, encoded...)
	}
	return os.NewSyscallError("sendto", unix.Sendto(s.fd, packet, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
}

// receive returns a copy, since callers keep the rules that they are shown.
func (s *socket) receive() ([]byte, error) {
	size, _, err := unix.Recvfrom(s.fd, s.buffer, unix.MSG_DONTWAIT)
	return slices.Clone(s.buffer[:max(size, 0)]), os.NewSyscallError("recvfrom", err)
}

func refusalIn(message netlink.Message) error {
	if message.Header.Type != netlink.Error && message.Header.Type != netlink.Done || len(message.Data) < 4 {
		return nil
	}
	if code := int32(binary.NativeEndian.Uint32(message.Data)); code != 0 {
		return &netlink.OpError{Op: "receive", Err: unix.Errno(-code)}
	}
	return nil
}
