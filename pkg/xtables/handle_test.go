package xtables_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/coreos/go-iptables/iptables"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

func newChain(handle *iptables.IPTables) error { return handle.NewChain("nat", "BY-HANDLE") }

func handleWithin(n *Node, finder *xtables.Finder, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(n.Context(), limit)
	defer cancel()
	return finder.WithIPTables(ctx, modeOf[n.Store], xtables.IPv4, newChain)
}

func TestAHandleRunsTheHostsBinaryOfTheMode(t *testing.T) {
	Each(t, func(n *Node) {
		n.Install(map[Store]Sbin{Legacy: NFTDefault, IptablesNFT: LegacyDefault}[n.Store])
		host := n.Spawn([]string{"unshare", "--mount", "sh", "-c", "touch /run/ready; exec sleep 600"})
		for _, err := os.Stat("/run/ready"); err != nil; _, err = os.Stat("/run/ready") {
			time.Sleep(10 * time.Millisecond)
		}
		n.Sh("mount -t tmpfs none /usr/sbin")
		finder := xtables.Finder{Host: mountns.OfProcess(host.PID())}

		n.Must(finder.WithIPTables(n.Context(), modeOf[n.Store], xtables.IPv6, newChain))

		n.Sh("umount /usr/sbin")
		n.Contains(n.Sh("ip6tables-"+string(modeOf[n.Store])+"-save"), "BY-HANDLE")
	}, Legacy, IptablesNFT)
}

func TestAHandlesErrorHasItsCauseAndTheLibrarysOwn(t *testing.T) {
	Run(t, func(n *Node) {
		err := primed(n).WithIPTables(n.Context(), xtables.NFT, xtables.IPv4, func(handle *iptables.IPTables) error {
			return handle.DeleteChain("nat", "ABSENT")
		})
		n.Contains(fmt.Sprint(err), "unknown: ", "/usr/sbin/iptables v1.", "exit status 1", "No chain/target/match by that name")
		refusal, ok := errors.AsType[*iptables.Error](err)
		Equal(n, "IsNotExist", ok && refusal.IsNotExist(), true)
	})
}

func TestAHungBinaryDoesNotOutlastAHandlesDeadline(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		for _, script := range []string{HungCommand, `[ "$1" = --version ] && echo iptables v1.4.21 || ` + HungCommand} {
			finder := restoreThat(n, "true")
			n.WriteFile("/usr/sbin/iptables", "#!/bin/sh\n"+script, 0o755)

			n.Contains(fmt.Sprint(handleWithin(n, finder, 500*time.Millisecond)), "command-timeout: ")

			for n.Running(HungCommand) { // a killed process takes a moment to go
				time.Sleep(10 * time.Millisecond)
			}
		}
	})
}

func TestAHandleNamesTheHolderOfTheLock(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		finder := primed(n)
		defer n.HoldLock()()
		n.Contains(fmt.Sprint(handleWithin(n, finder, time.Second)), "lock-timeout: ", "PID 1")
	})
}
