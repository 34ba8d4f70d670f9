package operating

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestBadUsageExitsTwo(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for _, line := range []string{
			"docter", "doctor --jsno", "doctor now", "list --host-root /nowhere", "repair --every 30s",
			"version 2", "repair --remove=", "completion nope", "help nope",
		} {
			reply := n.Command(strings.Fields(line)...)
			testbed.Equal(n, "exit status of "+line, reply.Exit, 2)
			n.Contains(reply.Stderr, "--help")
		}
	})
}

func TestEveryCommandHasHelpWithExamples(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for _, command := range []string{"doctor", "list", "repair", "install", "uninstall", "version"} {
			n.Contains(n.Command(command, "--help").OK().Stdout, "Examples:\n", "portmap-shim "+command, "--json", "--conf-dir", "--data-dir")
		}
		n.Contains(n.Command("help", "repair").OK().Stdout, "--remove")
		n.Contains(n.Command().OK().Stdout, "Available Commands")
	})
}

func TestShellsCanComplete(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh(testbed.Shim + " completion bash | bash -n")
		n.Contains(n.Command("__complete", "re").OK().Stdout, "repair")
		n.Contains(n.Command("__complete", "repair", "--d").OK().Stdout, "--dry-run", "--data-dir")
	})
}

func TestCommandsSayThatTheyNeedRoot(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		nobody := testbed.Via("unshare", "--user")
		for _, command := range []string{"doctor", "list", "repair"} {
			reply := n.Exec([]string{testbed.Shim, command}, nobody)
			testbed.Equal(n, "exit status", reply.Exit, 1)
			n.Contains(reply.Stderr, command+" must run as root")
		}
		n.Contains(n.Exec([]string{testbed.Shim, "version"}, nobody).OK().Stdout, "portmap-shim ", "commit")
	})
}

func TestColourIsForTerminalsOnlyAndNamesStayText(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const green = "\x1b[32m"
		n.Add(n.Pod("a"), web, testbed.Env("CNI_ARGS", "K8S_POD_NAME=x\x1b[2J\ty\n"))
		n.Lacks(n.Command("list").Stdout+n.Command("doctor").Stdout, "\x1b", "\t")

		onTerminal := "socat -u EXEC:'" + testbed.Shim + " list',pty -"
		shown := n.Sh("TERM=xterm " + onTerminal)
		n.Contains(shown, green+"live", `x\x1b[2J\ty\n`)
		n.Lacks(n.Sh("NO_COLOR=1 "+onTerminal), "\x1b")
	})
}
