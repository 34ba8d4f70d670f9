package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// The CNI error codes that the stories meet.
const (
	badConfig    = 7
	tryAgain     = 11
	notAvailable = 50
	internal     = 999
)

const (
	runDir     = "/run/portmap-shim"
	pendingDir = DataDir + "/pending"
	recordsDir = DataDir + "/records"
	// shortLimit is long enough for a loaded machine to get as far as the fault.
	shortLimit = 3 * time.Second
)

var (
	port80 = Map(8080, 80)
	debug  = Config(`"logLevel": "debug"`)
	brief  = Config(fmt.Sprintf(`"timeout": %q, "teardownTimeout": %[1]q`, shortLimit))
	// bare is a runtime's second DEL: no namespace and no earlier result.
	bare         = []Option{Config(`"prevResult": null`), Env("CNI_NETNS", "")}
	onlyIptables = Config(`"backend": "iptables"`)
)

// line is a line of the log.
type line struct {
	Time                                            time.Time
	Level, Msg, Verb, Network, Container, Interface string
	Pod, Store, Took, Cause, Error                  string
	Command, Namespace, Transaction, ModeReason     string
	Mappings                                        int
}

func logLines(n *Node) (lines []line) {
	n.Helper()
	for text := range strings.Lines(n.Log()) {
		lines = append(lines, Decode[line](n, text))
	}
	return lines
}

// logged returns the last line whose message has the text.
func logged(n *Node, text string) line {
	n.Helper()
	for _, l := range slices.Backward(logLines(n)) {
		if strings.Contains(l.Msg, text) {
			return l
		}
	}
	n.Fatalf("no line says %q in:\n%s", text, n.Log())
	return line{}
}

// ran returns the commands in a debug log, as "namespace: words".
func ran(n *Node) (commands []string) {
	for _, l := range logLines(n) {
		if l.Command != "" {
			commands = append(commands, l.Namespace+": "+l.Command)
		}
	}
	return commands
}

// writer returns the last restore that a debug log shows, as "namespace: path".
func writer(n *Node) string {
	for _, command := range slices.Backward(ran(n)) {
		if strings.HasSuffix(command, "--noflush") {
			tool, _, _ := strings.Cut(command, " -")
			return tool
		}
	}
	return "no restore"
}

func forgetLog(n *Node) { n.Must(os.RemoveAll(LogFile)) }

// storesOf returns the stores that hold rules of the pod, with spaces between.
func storesOf(n *Node, pod *Pod) Store {
	n.Helper()
	var holding []string
	for _, store := range Stores {
		if n.Holds(pod, store) {
			holding = append(holding, string(store))
		}
	}
	return Store(strings.Join(holding, " "))
}

const nowhere Store = ""

func expectIn(n *Node, pod *Pod, want Store) {
	n.Helper()
	if got := storesOf(n, pod); got != want {
		n.Errorf("the rules of %s are in %q, want %q; the log:\n%s", pod.Name, got, want, n.Log())
	}
}

func fileOf(dir string, pod *Pod) string {
	return fmt.Sprintf("%s/%s,%s,eth0.json", dir, Network, pod.ID)
}

func pendingCount() int {
	kept, _ := filepath.Glob(pendingDir + "/*")
	spilled, _ := filepath.Glob(runDir + "/spill/*/pending/*")
	return len(kept) + len(spilled)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// eventually allows for a loaded machine, on which a catch-up can run out of time and rest.
func eventually(n *Node, what string, done func() bool) {
	n.Helper()
	for deadline := time.Now().Add(90 * time.Second); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("never happened: %s; the log:\n%.8000s", what, n.Log())
		}
	}
}

// catchUp calls STATUS, as containerd does, until nothing is pending.
func catchUp(n *Node) {
	n.Helper()
	eventually(n, "the pending teardowns finish", func() bool {
		n.Call(Status, nil).OK()
		return pendingCount() == 0
	})
}

// inTime checks a deadline that is a promise, with room for a loaded machine.
func inTime(n *Node, reply Reply, limit time.Duration) Reply {
	n.Helper()
	if reply.Took > limit+4*time.Second {
		n.Errorf("took %s with a limit of %s: %s", reply.Took, limit, reply)
	}
	return reply
}

// strand leaves a legacy node's pod with its rules in place and its teardown pending.
func strand(n *Node, pod *Pod, options ...Option) {
	n.Helper()
	n.Add(pod, options...)
	n.Install(Broken)
	n.Del(pod, options...)
	n.Install(LegacyDefault)
	expectIn(n, pod, Legacy)
}

// beforeRestore makes a restore tool of the node's mode run a shell fragment,
// for faults that this kernel cannot be made to have.
func beforeRestore(n *Node, family, fragment string) {
	n.Helper()
	mode := "nft"
	if n.Store == Legacy {
		mode = "legacy"
	}
	tool := family + "-" + mode + "-restore"
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" = --version ] || { %s; }\n%s/%s \"$@\"\n", fragment, ToolDir, tool)
	n.WriteFile("/usr/sbin/"+family+"-restore", script, 0o755)
	n.WriteFile("/usr/sbin/"+tool, script, 0o755)
}

func failWith(status int, message string) string {
	return fmt.Sprintf("echo %q >&2; exit %d", message, status)
}

// hostAt shows the node's whole file system at a folder, as a hostPath volume does.
func hostAt(n *Node) (dir string, option Option) {
	dir = "/opt/host"
	n.Sh("mkdir " + dir + "; mount --rbind / " + dir)
	return dir, Config(fmt.Sprintf(`"hostRoot": %q`, dir))
}

// ownPIDs hides the host's PID 1. It goes after InContainer.
var ownPIDs = Via("unshare", "--pid", "--fork", "--mount-proc")

// table runs a story on a node of its own for each row.
func table[Row any](t *testing.T, store Store, rows map[string]Row, story func(*Node, Row)) {
	t.Parallel()
	for name, row := range rows {
		t.Run(name, func(t *testing.T) { On(t, store, func(n *Node) { story(n, row) }) })
	}
}
