//go:build matrix

package kernel

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestMain(m *testing.M) {
	if arguments, _ := os.ReadFile("/proc/cmdline"); !bytes.Contains(arguments, []byte("portmap-shim.matrix")) {
		fmt.Fprintln(os.Stderr, "These stories change the kernel. Run them with `make matrix`.")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// netfilterModule matches the name of a module that holds or serves rules or policies.
var netfilterModule = regexp.MustCompile(`\b(nft?_\w+|nfnetlink\w*|xfrm_user|xt_\w+|x_tables|ip6?_tables|ip6?table_\w+|ip6?t_\w+)\b`)

// fresh runs a story on a kernel that has no netfilter module loaded, and
// cannot load the hidden ones.
func fresh(t *testing.T, store Store, hidden []string, story func(*Node)) {
	t.Helper()
	Alone(t, store, func(n *Node) {
		var conf string
		for _, module := range hidden {
			conf += "install " + module + " /bin/false\n"
		}
		n.Must(os.WriteFile("/etc/modprobe.d/hidden.conf", []byte(conf), 0o644))
		defer os.Remove("/etc/modprobe.d/hidden.conf")
		unloadNetfilter(n)
		story(n)
	})
}

// eachFresh is fresh for every store, with nothing hidden.
func eachFresh(t *testing.T, story func(*Node)) {
	for _, store := range Stores {
		t.Run(string(store), func(t *testing.T) { fresh(t, store, nil, story) })
	}
}

// unloadNetfilter keeps trying, because the last story's namespaces let go of their modules late.
func unloadNetfilter(n *Node) {
	n.Helper()
	for deadline := time.Now().Add(time.Minute); len(loaded(n)) > 0; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatalf("cannot unload %s", loaded(n))
		}
		for _, module := range loaded(n) {
			_ = unix.DeleteModule(module, unix.O_NONBLOCK)
		}
	}
}

// loaded lists the netfilter modules, the newest first.
func loaded(n *Node) (modules []string) {
	n.Helper()
	text, err := os.ReadFile("/proc/modules")
	n.Must(err)
	for line := range strings.Lines(string(text)) {
		if name, _, _ := strings.Cut(line, " "); netfilterModule.MatchString(name) {
			modules = append(modules, name)
		}
	}
	return modules
}

// moduleRequests returns what modprobe was asked for while f ran.
func moduleRequests(n *Node, f func()) []string {
	n.Helper()
	const setting, log = "/proc/sys/kernel/modprobe", "/tmp/modprobe.log"
	usual, err := os.ReadFile(setting)
	n.Must(err)
	n.WriteFile("/tmp/modprobe", "#!/bin/sh\nfor name; do :; done; echo $name >>"+log+"\nexec "+string(bytes.TrimSpace(usual))+` "$@"`, 0o755)
	n.Must(os.WriteFile(log, nil, 0o644))
	n.Must(os.WriteFile(setting, []byte("/tmp/modprobe"), 0o644))
	defer func() { n.Must(os.WriteFile(setting, usual, 0o644)) }()
	f()
	requests, err := os.ReadFile(log)
	n.Must(err)
	return strings.Fields(string(requests))
}
