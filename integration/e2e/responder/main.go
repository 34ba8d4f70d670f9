//go:build e2e

// Responder is the program in the tests' container image.
//
//	responder [NAME FIRST-PORT COUNT]
//
// It answers TCP and UDP on the ports with "NAME:port", and then echoes what a
// TCP client sends. With no arguments it only holds a sandbox open.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	if len(os.Args) > 1 {
		name, first, count := os.Args[1], must(strconv.Atoi(os.Args[2])), must(strconv.Atoi(os.Args[3]))
		// The first port opens last, so that its answer vouches for all of them.
		for port := first + count - 1; port >= first; port-- {
			at, answer := fmt.Sprintf(":%d", port), fmt.Appendf(nil, "%s:%d", name, port)
			go answerPackets(must(net.ListenPacket("udp", at)), answer)
			go answerStreams(must(net.Listen("tcp", at)), answer)
		}
	}
	<-stop
}

func answerStreams(listener net.Listener, answer []byte) {
	for {
		conn := must(listener.Accept())
		go func() {
			defer conn.Close()
			_, _ = conn.Write(answer)
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func answerPackets(conn net.PacketConn, answer []byte) {
	for {
		if _, from, err := conn.ReadFrom(make([]byte, 16)); err == nil {
			_, _ = conn.WriteTo(answer, from)
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
