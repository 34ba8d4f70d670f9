package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Sbin is what a machine or an image has in /usr/sbin.
type Sbin string

// The kinds of sbin folder. Those that hold iptables-nft hold nft too.
const (
	NFTDefault    Sbin = "nft-default"
	LegacyDefault Sbin = "legacy-default"
	NFTOnly       Sbin = "nft-only"
	LegacyOnly    Sbin = "legacy-only"
	Empty         Sbin = "empty"
	// Broken commands print BrokenLibrary and exit 127.
	Broken Sbin = "broken"
	// Hung commands run HungCommand.
	Hung Sbin = "hung"
)

// What Broken and Hung commands leave to look for.
const (
	BrokenLibrary = "libxtables.so.12"
	HungCommand   = "sleep 86399"
)

// XtablesLock is the lock file of iptables-legacy.
const XtablesLock = "/run/xtables.lock"

var commands = []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"}

// Install replaces the host's /usr/sbin.
func (n *Node) Install(sbin Sbin) {
	n.Helper()
	n.fill("/usr/sbin", sbin)
}

// InContainer runs a call in a mount namespace of its own, with another
// /usr/sbin, as a containerised runtime does. The set-up is more shell commands
// to run there first.
func (n *Node) InContainer(sbin Sbin, setUp ...string) Option {
	n.Helper()
	dir, err := os.MkdirTemp("/run/testbed", "sbin")
	n.Must(err)
	n.fill(dir, sbin)
	script := append([]string{"mount --bind " + dir + " /usr/sbin"}, setUp...)
	return Via("unshare", "--mount", "sh", "-ec", strings.Join(script, "\n")+"\n"+`exec "$@"`, "container")
}

func (n *Node) fill(dir string, sbin Sbin) {
	n.Helper()
	script := []string{"cd " + dir, "rm -f ./*"}
	provide := func(mode string, plain bool) {
		script = append(script, fmt.Sprintf("cp %s/xtables-%s-multi .", ToolDir, mode))
		if mode == "nft" {
			script = append(script, "cp "+ToolDir+"/nft .")
		}
		for _, command := range commands {
			names := []string{strings.Replace(command, "tables", "tables-"+mode, 1)}
			if plain {
				names = append(names, command)
			}
			for _, name := range names {
				script = append(script, fmt.Sprintf("ln -s xtables-%s-multi %s", mode, name))
			}
		}
	}
	fake := func(body string) {
		for _, command := range commands {
			script = append(script, fmt.Sprintf(`printf '#!/bin/sh\n%s\n' >%s`, body, command))
		}
		script = append(script, "chmod +x ./*")
	}
	switch sbin {
	case NFTDefault, LegacyDefault:
		provide("nft", sbin == NFTDefault)
		provide("legacy", sbin == LegacyDefault)
	case NFTOnly:
		provide("nft", true)
	case LegacyOnly:
		provide("legacy", true)
	case Broken:
		fake(`echo "$0: error while loading shared libraries: ` + BrokenLibrary + `: file too short" >&2; exit 127`)
	case Hung:
		fake(HungCommand)
	case Empty:
	}
	n.Sh(strings.Join(script, "\n"))
}

// KubeletUses leaves the chains that kubelet and kube-proxy leave, in Legacy or IptablesNFT.
func (n *Node) KubeletUses(store Store) {
	n.Helper()
	n.Sh(fmt.Sprintf(`%s -t mangle -N KUBE-IPTABLES-HINT
		%[1]s -t nat -N KUBE-SERVICES
		%[1]s -t nat -A PREROUTING -j KUBE-SERVICES`, store))
}

// HoldLock takes the xtables lock in this process, PID 1, until release is called.
func (n *Node) HoldLock() (release func()) {
	n.Helper()
	lock, err := os.OpenFile(XtablesLock, os.O_CREATE|os.O_RDONLY, 0o600)
	n.Must(err)
	n.Must(unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	return func() { lock.Close() }
}

// ReloadFirewall drops every rule in every store, as a firewall's reload does.
// Each table is emptied in one step, so a repair that runs meanwhile cannot make it fail.
func (n *Node) ReloadFirewall() {
	n.Helper()
	n.Sh(`nft flush ruleset
		for family in ip ip6; do for table in $(cat /proc/net/${family}_tables_names); do
			printf '*%s\nCOMMIT\n' $table | ${family}tables-legacy-restore --wait
		done; done`)
}

// Without runs a call with a capability, such as "net_admin", taken away.
func Without(capability string) Option {
	return Via("setpriv", "--bounding-set", "-"+capability, "--inh-caps", "-"+capability)
}

// Running reports whether a process on the node has that text in its command line.
func (n *Node) Running(text string) bool {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, file := range files {
		if words, _ := os.ReadFile(file); strings.Contains(strings.ReplaceAll(string(words), "\x00", " "), text) {
			return true
		}
	}
	return false
}
