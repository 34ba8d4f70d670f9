package faults

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestEachOperationLeavesOneLineAndNothingOnStderr(t *testing.T) {
	Each(t, func(n *Node) {
		web, named := n.Ghost("web"), Env("CNI_ARGS", "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web-0")
		verbs := []Verb{Add, Check, Status, GC, Del}
		for _, verb := range verbs {
			Equal(n, string(verb)+"'s stderr", n.Call(verb, web, port80.Run(2), named).OK().Stderr, "")
		}

		lines := logLines(n)
		if len(lines) != len(verbs) {
			n.Fatalf("the log:\n%s", n.Log())
		}
		for i, got := range lines {
			want := line{Time: got.Time, Took: got.Took, Level: "info", Msg: string(verbs[i]) + " done", Verb: string(verbs[i]), Network: Network}
			if verbs[i] != Status && verbs[i] != GC {
				want.Container, want.Interface, want.Pod, want.Mappings = web.ID, "eth0", "shop/web-0", 2
			}
			if verbs[i] == Add || verbs[i] == Status {
				want.Store = string(n.Store)
			}
			Equal(n, "line", got, want)
			Equal(n, "it has its times", got.Time.IsZero() || got.Took == "", false)
		}
	})
}

func TestDebugAddsCommandsAndTransactionsToTheFileOnly(t *testing.T) {
	Run(t, func(n *Node) {
		web := n.Ghost("web")
		Equal(n, "stderr", n.Add(web, port80, debug).Stderr, "")
		n.Contains(n.Log(), "--to-destination "+web.IPv4+":80", "iptables-restore --noflush")
		for _, l := range logLines(n) {
			Equal(n, "container", l.Container, web.ID)
		}
	})
}

func TestAQuietLogKeepsOnlyFailures(t *testing.T) {
	Run(t, func(n *Node) {
		web, quiet := n.Ghost("web"), Config(`"logLevel": "error"`)
		n.Add(web, port80, quiet)
		Equal(n, "the log", n.Log(), "")

		reply := n.Call(Check, web, Map(9090, 80), quiet)
		Equal(n, "the logged error", logged(n, "CHECK failed").Error, Decode[CNIError](n, reply.Stdout).Msg)
	})
}

func TestARequestsTextCannotForgeALineOrDriveATerminal(t *testing.T) {
	Run(t, func(n *Node) {
		const text = "a\n{\"msg\": \"forged\"}\x1b[2J"
		reply := n.Call(Add, n.Ghost("web"), port80, Env("CNI_CONTAINERID", text), Env("CNI_ARGS", "K8S_POD_NAME="+text))
		Equal(n, "lines in the log", len(logLines(n)), 1)
		Equal(n, "lines on stderr", strings.Count(reply.Stderr, "\n"), 1)
		n.Lacks(reply.Stdout+reply.Stderr+n.Log(), "\x1b")
	})
}

func TestTheLogStaysBoundedAndWholeUnderConcurrentWriters(t *testing.T) {
	Run(t, func(n *Node) {
		const limit, writers = 4 << 20, 30
		n.WriteFile(LogFile, strings.Repeat("{}\n", (limit-1000)/3), 0o640)
		n.WriteFile(LogFile+".1", "the oldest\n", 0o640)
		web := n.Ghost("web")
		var calls []*Process
		for range writers {
			calls = append(calls, n.Start(Check, web))
		}
		for _, call := range calls {
			call.Wait().OK()
		}

		Equal(n, "files", n.Sh("ls "+filepath.Dir(LogFile)), "portmap-shim.log\nportmap-shim.log.1\n")
		Equal(n, "the log began anew", len(n.Log()) < limit/2, true)
		kept := n.Sh(fmt.Sprintf("cat %s.1 %[1]s | grep -vx {}", LogFile))
		for text := range strings.Lines(kept) {
			Equal(n, "a line's message", Decode[line](n, text).Msg, "CHECK done")
		}
		Equal(n, "lines", strings.Count(kept, "\n"), writers)
	})
}

func TestALogThatCannotBeWrittenFailsNothing(t *testing.T) {
	const folder = "mkdir /var/log/portmap-shim; "
	table(t, IptablesNFT, map[string]string{
		"read-only": "mount -o remount,bind,ro /var/log",
		"full":      "mount -t tmpfs -o size=64k,mode=755 none /var/log; cat /dev/zero >/var/log/filler || true",
		"a folder":  "mkdir -p " + LogFile,
		"a pipe":    folder + "mkfifo " + LogFile,
		"a link":    folder + "ln -s /opt/elsewhere " + LogFile,
	}, func(n *Node, spoil string) {
		n.Sh(spoil)
		web := n.Ghost("web")
		n.Add(web, port80)
		n.Call(Check, web, port80).OK()
		n.Del(web)
		Equal(n, "rules", n.Holds(web), false)
		Equal(n, "a file behind the link", exists("/opt/elsewhere"), false)
	})
}

func TestAWarningToAStderrThatNobodyReadsDoesNotEndAnAdd(t *testing.T) {
	Run(t, func(n *Node) {
		n.Install(Empty)
		web := n.Ghost("web")
		n.Add(web, port80, deafStderr)
		expectIn(n, web, Nftables)
	})
}
