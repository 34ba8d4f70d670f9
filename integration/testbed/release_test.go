package testbed

import (
	"strings"
	"testing"
)

// The statuses and messages are those of the real releases.
func TestScriptsHaveTheDefectsOfTheirReleases(t *testing.T) {
	const (
		commentFirst = ` JUMPS -p tcp -m comment --comment "a \"b\"" -m multiport --dports 80 -j RETURN`
		commentLast  = ` JUMPS -p tcp -m multiport --dports 80 -m comment --comment "a \"b\"" -j RETURN`
	)
	Run(t, func(n *Node) {
		restore := func(commands ...string) Reply {
			return n.Exec([]string{"/usr/sbin/iptables-restore", "--noflush"}, Stdin("*nat\n"+strings.Join(commands, "\n")+"\nCOMMIT\n"))
		}
		refuses := func(reply Reply, status int, message string) {
			n.Helper()
			Equal(n, "exit status", reply.Exit, status)
			n.Contains(reply.Stderr, message)
		}

		n.InstallRelease("/usr/sbin", Release{"1.8.2", IptablesNFT, PolledWait, PolledWait})
		restore(":JUMPS - [0:0]", "-A"+commentFirst).OK()
		n.Contains(n.Exec([]string{"/usr/sbin/iptables", "-t", "nat", "-S"}).OK().Stdout, commentLast)
		refuses(restore("-D"+commentFirst), 1, "line 2 failed")
		restore("-D" + commentLast).OK()

		n.InstallRelease("/usr/sbin", Release{"1.8.4", IptablesNFT, PolledWait, PolledWait})
		refuses(restore(":POD - [0:0]", "-A POD -j RETURN"), 2, "Bad argument `-'\nError occurred at line: 3")
		restore("-N POD", "-A POD -j RETURN").OK()
		restore("-I JUMPS 1 -j POD", ":POD - [0:0]").OK()
	})
}
