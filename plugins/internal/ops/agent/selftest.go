package agent

import (
	"fmt"
	"net"
	"time"
)

const selfTestTimeout = 20 * time.Second

// connectToSelf is what `helm test` runs, in a pod whose host port should lead to the listen address.
func connectToSelf(listen, hostPort string) error {
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	time.AfterFunc(selfTestTimeout, func() { listener.Close() })
	if _, err := net.DialTimeout("tcp", hostPort, selfTestTimeout); err != nil {
		return fmt.Errorf("the host port does not answer: %w", err)
	}
	if _, err := listener.Accept(); err != nil {
		return fmt.Errorf("%s answers, but leads somewhere else than this pod", hostPort)
	}
	fmt.Println(hostPort, "leads to this pod")
	return nil
}
