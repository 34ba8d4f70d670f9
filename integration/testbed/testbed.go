// Package testbed gives a test a throwaway node: new network, mount and PID
// namespaces in which the test process is PID 1 and plays the host. Pods, a
// client on the LAN and faults are all made inside, so the machine's own
// firewall, interfaces and files are never touched.
package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// insideVariable names the test that this process was started to run.
const insideVariable = "TESTBED_INSIDE"

// Store is a place in the kernel that holds rules.
type Store string

// The rule stores.
const (
	Legacy      Store = "iptables-legacy"
	IptablesNFT Store = "iptables-nft"
	Nftables    Store = "nftables"
)

// Stores lists every rule store.
var Stores = []Store{Legacy, IptablesNFT, Nftables}

// Run runs a story on a new node whose iptables is in nft mode.
func Run(t *testing.T, story func(*Node)) {
	t.Helper()
	On(t, IptablesNFT, story)
}

// On runs a story on a new node that is set up so that ADD writes to store.
// It runs in parallel with other stories.
func On(t *testing.T, store Store, story func(*Node)) {
	t.Helper()
	t.Parallel()
	Alone(t, store, story)
}

// Alone is On for a story that must have the machine to itself.
func Alone(t *testing.T, store Store, story func(*Node)) {
	t.Helper()
	Isolate(t, func() { story(newNode(t, store)) })
}

// Each runs a story once for each of the stores; none means all of them.
func Each(t *testing.T, story func(*Node), stores ...Store) {
	t.Helper()
	t.Parallel()
	if len(stores) == 0 {
		stores = Stores
	}
	for _, store := range stores {
		t.Run(string(store), func(t *testing.T) { On(t, store, story) })
	}
}

// Inside reports whether this process is the PID 1 that Isolate started.
func Inside() bool { return os.Getenv(insideVariable) != "" && os.Getpid() == 1 }

// Isolate runs the calling test again as PID 1 of new network, mount and PID
// namespaces, and calls body there. Whatever body starts dies with them.
func Isolate(t *testing.T, body func()) {
	t.Helper()
	if Inside() {
		body()
		return
	}
	if err := build(); err != nil {
		t.Fatal(err)
	}
	words := []string{"unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"}
	if os.Geteuid() != 0 {
		// Two steps: a network namespace made before the ID map exists has an
		// unreadable /proc/net/ip_tables_names.
		words = append([]string{"unshare", "--map-root-user"}, words...)
	}
	words = append(append(words, os.Args...), "-test.run="+exactly(t.Name()), "-test.v=true", "-test.count=1")

	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name())
	out, err := cmd.CombinedOutput()
	said := strings.TrimSpace(runnerLines.ReplaceAllString(string(out), ""))
	switch {
	case err != nil || !strings.Contains(string(out), fmt.Sprintf("--- PASS: %s ", t.Name())):
		t.Fatalf("on the test node (%v):\n%s", err, said)
	case said != "":
		t.Log("\n" + said)
	}
}

// runnerLines are the inner test runner's own lines, which the outer one repeats.
var runnerLines = regexp.MustCompile(`(?m)^\x16?\s*(=== [A-Z]+|--- [A-Z]+:|PASS$|FAIL$).*\n`)

func exactly(name string) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^") + "$"
}
