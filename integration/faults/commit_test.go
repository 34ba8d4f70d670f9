package faults

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// statOf returns a process's state, and its time in the kernel in hundredths of a second.
func statOf(n *Node, process *Process) (state string, kernelTime int) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", process.PID()))
	n.Must(err)
	fields := strings.Fields(string(text))
	kernelTime, _ = strconv.Atoi(fields[14])
	return fields[2], kernelTime
}

// startLongCommit takes seconds with a batch that is small enough for an ordinary user to send. To name
// an anonymous set, the kernel parses the number in each other set's name, and holds its commit lock meanwhile.
func startLongCommit(n *Node) *Process {
	n.Sh(`nft 'add table ip slow; add chain ip slow c'
		for batch in $(seq 10 25); do
			seq -f "add set ip slow __set$batch%03g` + strings.Repeat("0", 200) + ` { type mark; }" 400 | nft -f -
		done`)
	n.WriteFile("/run/slow.nft", strings.Repeat("add rule ip slow c tcp dport { 1, 3 }\n", 400), 0o600)
	return n.Spawn([]string{"nft", "-f", "/run/slow.nft"})
}

func TestDelDoesNotWaitForAnotherProgramsLongCommit(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web := n.Ghost("web")
		n.Add(web, port80)
		other := startLongCommit(n)
		eventually(n, "the commit begins", func() bool { _, kernelTime := statOf(n, other); return kernelTime > 15 })

		reply := n.Del(web, Config(`"teardownTimeout": "500ms"`))

		if state, _ := statOf(n, other); state == "Z" {
			n.Errorf("DEL outlasted the commit: %s", reply)
		}
		n.Contains(reply.Stderr, "command-timeout")
		other.Wait().OK()
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestDelBesideANetfilterSocketDoesItsWorkInAChild(t *testing.T) {
	Each(t, func(n *Node) {
		var conn netfilter.Conn
		defer conn.Close()
		n.Must(netfilter.CheckNftables(&conn))
		web := n.Ghost("web")
		n.Add(web, port80)

		reply := n.Del(web, Config(`"logLevel": "loud"`))

		expectIn(n, web, nowhere)
		n.Contains(reply.Stderr, "logLevel")
		Equal(n, "stdout", reply.Stdout, "")
		if n.Store != Legacy {
			return
		}
		n.Add(web, port80)
		beforeRestore(n, "iptables", "kill -KILL $PPID")
		n.Contains(n.Del(web).Stderr, "DEL crashed", "killed")
		Equal(n, "pending teardowns", pendingCount(), 1)
	})
}
