package plugin

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
)

const (
	stallMilliseconds = 50
	// headSize is as much of a request as is kept to judge it by during a stall.
	headSize = 64 << 10
)

// input is stdin, with an end even if the caller never closes it. A stall is the
// end once the request is whole, or half of the call's time is gone.
type input struct {
	began time.Time
	verb  Verb
	head  []byte
}

func (in *input) Read(into []byte) (int, error) {
	for stalled() {
		request, damage := config.Parse(in.head)
		if settings, _ := request.Settings(); damage == nil || time.Since(in.began) > in.verb.limit(settings)/2 {
			return 0, io.EOF
		}
	}
	size, err := os.Stdin.Read(into)
	in.head = append(in.head, into[:min(size, headSize-len(in.head))]...)
	return size, err
}

func stalled() bool {
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(unix.Stdin), Events: unix.POLLIN}}, stallMilliseconds)
	return ready == 0 || errors.Is(err, unix.EINTR)
}
