// Package install_test runs install and uninstall on nodes with real plugins and pods.
package install_test

import (
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

const (
	binDir   = testbed.DeployedBinDir
	confDir  = testbed.DeployedConfDir
	conflist = testbed.DeployedConflist
	stock    = testbed.StockConflist

	portmap    = binDir + "/portmap"
	bridge     = binDir + "/bridge"
	shim       = binDir + "/portmap-shim"
	wrapper    = binDir + "/iptables-shim"
	savedStock = binDir + "/portmap-shim.d/portmap"
	journal    = binDir + "/portmap-shim.d/journal.json"
)

// switched is the stock conflist after an earlier release's install, or as written by hand.
var switched = retyped(stock)

func retyped(text string) string {
	return strings.ReplaceAll(text, `"type": "portmap"`, `"type": "portmap-shim"`)
}

// named is the text for another network.
func named(name, text string) string { return strings.Replace(text, `"pods"`, `"`+name+`"`, 1) }

type node struct{ testbed.Deployment }

func run(t *testing.T, story func(node)) {
	t.Helper()
	testbed.Run(t, func(n *testbed.Node) { story(node{n.DeployStock()}) })
}

// words completes a command line, given without the program.
func words(program, line string) []string {
	return append(append([]string{program}, strings.Fields(line)...), "--conf-dir", confDir)
}

func (n node) try(line string, options ...testbed.Option) testbed.Reply {
	n.Helper()
	return n.Exec(words(testbed.Shim, line), options...)
}

// must runs a command that has to succeed, and returns what it printed.
func (n node) must(line string) string {
	n.Helper()
	return n.try(line).OK().Stdout
}

// fails runs a command that has to end with the status and print all the parts.
func (n node) fails(status int, line string, parts ...string) {
	n.Helper()
	reply := n.try(line)
	if reply.Exit != status {
		n.Fatalf("want exit %d from %s", status, reply)
	}
	n.Contains(reply.Stdout+reply.Stderr, parts...)
}

func (n node) holds(path, want string) {
	n.Helper()
	if got := n.Text(path); got != want {
		n.Errorf("%s holds:\n%.2000s\nwant:\n%.2000s", path, got, want)
	}
}

func (n node) isCopyOf(path, original string) {
	n.Helper()
	if n.Text(path) != n.Text(original) {
		n.Errorf("%s is not a copy of %s", path, original)
	}
}

func (n node) edit(old, with string) {
	n.Helper()
	n.Contains(n.Text(conflist), old)
	n.Must(os.WriteFile(conflist, []byte(strings.Replace(n.Text(conflist), old, with, 1)), 0))
}

// expectOurs checks which names have one of our plugins.
func (n node) expectOurs(dir, want string) {
	n.Helper()
	got := n.Sh(`cd ` + dir + `; for name in bridge firewall portmap ptp; do
		if cmp -s $name ` + testbed.Shim + ` || cmp -s $name ` + testbed.Wrapper + `; then echo $name; fi; done | xargs`)
	testbed.Equal(n.Node, "our names in "+dir, strings.TrimSpace(got), want)
}

const allNames = "bridge firewall portmap ptp"

// nextRelease returns a portmap-shim, with its iptables-shim, that differs from the built one.
func (n node) nextRelease() string {
	n.Sh(`cp -r ` + testbed.ProductDir + `/. /run/next; for file in /run/next/*-shim; do echo next >>$file; done`)
	return "/run/next/portmap-shim"
}

// report is what --json prints.
type report struct {
	DryRun  bool
	Error   *cause.Error
	Actions []struct {
		Action, Path, Container, Network, Detail, Diff string
		Error                                          *cause.Error
	}
}

func (r report) summary() string {
	var lines []string
	for _, action := range r.Actions {
		lines = append(lines, action.Action+" "+action.Path)
	}
	return strings.Join(lines, "; ")
}
