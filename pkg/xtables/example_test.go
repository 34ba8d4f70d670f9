package xtables_test

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"

	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// The usual way: ask for the node's mode, and run a command in it. This one only
// reads. Its output is the node's own, so it is not checked here.
func ExampleFinder_Mode() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	finder := xtables.Finder{Host: mountns.Host()}

	decision := finder.Mode(ctx)
	result, err := finder.Run(ctx, decision.Mode, xtables.IPv4, xtables.Invocation{Tool: xtables.Save})
	if err != nil {
		fmt.Println(err) // the cause, the evidence and the remedy
		return
	}
	fmt.Printf("# %s, because %s\n%s", decision.Mode, decision.Reason, result.Stdout)
}

// Whatever mode the plain iptables is in, this runs one that is in legacy mode.
// It asks only for the version, which needs no privilege and touches no rule.
func Example() {
	var finder xtables.Finder

	result, err := finder.Run(context.Background(), xtables.Legacy, xtables.IPv6, xtables.Invocation{Args: []string{"--version"}})
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(strings.Fields(string(result.Stdout))[0])
	// Output: ip6tables
}

// A program that is written for go-iptables keeps its calls, and gains the
// node's own binary and a deadline. The output is the node's, so it is not checked.
func ExampleFinder_WithIPTables() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	finder := xtables.Finder{Host: mountns.Host()}

	var chains []string
	err := finder.WithIPTables(ctx, finder.Mode(ctx).Mode, xtables.IPv4, func(handle *iptables.IPTables) (err error) {
		chains, err = handle.ListChains("nat")
		return err
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(chains)
}
