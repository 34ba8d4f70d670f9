package proc

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// The child's descriptors. Nothing is ever written to the lifeline.
const (
	stdin = iota
	stdout
	stderr
	lifeline
)

// stderrLimit keeps a program that loops on an error from filling the memory.
const stderrLimit = 16 << 10

// pipes has both ends of each of a child's descriptors. An end that is closed is -1.
type pipes struct{ child, ours []int }

// open returns the child's ends.
func (p *pipes) open() (files []uintptr, err error) {
	for number := range lifeline + 1 {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("pipe2", err)
		}
		if number == stdout || number == stderr {
			ends[0], ends[1] = ends[1], ends[0]
		}
		p.child, p.ours = append(p.child, ends[0]), append(p.ours, ends[1])
		files = append(files, uintptr(ends[0]))
	}
	_, err = unix.FcntlInt(uintptr(p.ours[stdin]), unix.F_SETFL, unix.O_NONBLOCK)
	return files, err
}

func closeEnd(end *int) {
	if *end >= 0 {
		unix.Close(*end)
		*end = -1
	}
}

func (p *pipes) close() {
	for number := range p.ours {
		closeEnd(&p.child[number])
		closeEnd(&p.ours[number])
	}
}

// exchange writes the input and reads both outputs, until the child has closed
// them or has ended. A daemon that it left behind may keep them open.
func (p *pipes) exchange(input []byte, pid int) (output, messages []byte) {
	const (
		pollMilliseconds = 50
		// readsAfterEnd empties a pipe of the largest usual size.
		readsAfterEnd = 64
	)
	for number := range lifeline {
		closeEnd(&p.child[number])
	}
	buffer := make([]byte, 16<<10)
	read := func(number int) []byte {
		size, err := unix.Read(p.ours[number], buffer)
		if size <= 0 && !errors.Is(err, unix.EINTR) {
			closeEnd(&p.ours[number])
		}
		return buffer[:max(size, 0)]
	}
	for reads := 0; reads < readsAfterEnd && max(p.ours[stdin], p.ours[stdout], p.ours[stderr]) >= 0; {
		ended := hasEnded(pid, unix.WNOHANG)
		if ended {
			killGroup(pid)
			reads++
		}
		ends := []unix.PollFd{
			{Fd: int32(p.ours[stdin]), Events: unix.POLLOUT},
			{Fd: int32(p.ours[stdout]), Events: unix.POLLIN},
			{Fd: int32(p.ours[stderr]), Events: unix.POLLIN},
		}
		if ready, _ := unix.Poll(ends, pollMilliseconds); ready == 0 && ended {
			break
		}
		if ends[stdin].Revents != 0 {
			size, err := unix.Write(p.ours[stdin], input)
			// A program need not read it all.
			if input = input[max(size, 0):]; len(input) == 0 || errors.Is(err, unix.EPIPE) {
				closeEnd(&p.ours[stdin])
			}
		}
		if ends[stdout].Revents != 0 {
			output = append(output, read(stdout)...)
		}
		if ends[stderr].Revents != 0 {
			messages = append(messages, read(stderr)...)
			messages = messages[:min(len(messages), stderrLimit)]
		}
	}
	return output, messages
}
