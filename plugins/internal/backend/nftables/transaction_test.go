package nftables

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

func tableNamed(n *testbed.Node, name string) netfilter.NFT {
	table := netfilter.NFT{Conn: &netfilter.Conn{}, Family: netfilter.IPv4, Name: name}
	n.Cleanup(table.Conn.Close)
	return table
}

// reload replaces the table with one whose chain "c" has a rule for each comment.
func reload(ctx context.Context, table netfilter.NFT, comments ...string) error {
	t := NewTransaction(table)
	t.addTable()
	t.request(unix.NFT_MSG_DELTABLE, 0)
	t.addTable()
	t.addChain(chain{name: "c"})
	for _, comment := range comments {
		t.appendRule("c", rule{[]clause{accept}, comment})
	}
	return t.Commit(ctx)
}

func deleteCommented(ctx context.Context, table netfilter.NFT, comment string) error {
	table, err := table.Pin()
	if err != nil {
		return err
	}
	chain, err := table.Chain(ctx, "c")
	if chain == nil {
		return err
	}
	t := NewTransaction(table)
	for _, rule := range chain.Rules {
		if rule.Comment == comment {
			t.DeleteRule("c", rule.Handle)
		}
	}
	return t.Commit(ctx)
}

// beside repeats the work until the function that it returns is called.
func beside(n *testbed.Node, work func() error) (stop func()) {
	ctx, cancel := context.WithCancel(n.Context())
	var worker sync.WaitGroup
	worker.Go(func() {
		for ctx.Err() == nil {
			if err := work(); err != nil && !errors.Is(err, netfilter.ErrChanged) {
				n.Error(err)
				return
			}
		}
	})
	return func() {
		cancel()
		worker.Wait()
	}
}

func TestDeletionNeverHitsTheRuleThatAReloadGaveItsHandle(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		loader, deleter := tableNamed(n, "t"), tableNamed(n, "t")
		defer beside(n, func() error { return deleteCommented(n.Context(), deleter, "dead") })()
		for comments, i := []string{"dead", "live"}, 0; i < 1000; i++ {
			slices.Reverse(comments)
			n.Must(reload(n.Context(), loader, comments...))
			chain, err := loader.Chain(n.Context(), "c")
			n.Must(err)
			if !slices.ContainsFunc(chain.Rules, func(r netfilter.Rule) bool { return r.Comment == "live" }) {
				n.Fatalf("the live rule was deleted after reload %d", i)
			}
		}
	})
}

func TestDeletionGetsThroughBesideAWriterThatNeverRests(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		ours, theirs := tableNamed(n, "ours"), tableNamed(n, "theirs")
		defer beside(n, func() error { return reload(n.Context(), theirs, "any") })()
		for range 50 {
			n.Must(reload(n.Context(), ours, "dead"))
			n.Must(deleteCommented(n.Context(), ours, "dead"))
		}
		n.Lacks(n.Sh("nft list table ip ours"), "dead")
	})
}

// A set that does not exist gets the same answer from the kernel as a module that does not.
func TestRefusedBatchNamesTheOneModuleThatIsMissing(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		absent := newClause("lookup", meta(expr.MetaKeyMARK), &expr.Lookup{SourceRegister: 1, SetName: "none"}).needing("nft_absent")
		tr := NewTransaction(tableNamed(n, "t"))
		tr.addTable()
		tr.addChain(sharedChains[len(sharedChains)-1].chain)
		tr.appendRule(masqChain, rule{clauses: []clause{destIsLocal, absent, masquerade}})

		err := tr.Commit(n.Context())
		testbed.Equal(n, "cause", cause.Of(err).Kind, cause.KernelUnsupported)
		n.Contains(err.Error(), "modprobe nft_absent")
		n.Lacks(err.Error(), "nft_masq", "nft_fib", "nft_chain_nat")
		testbed.Equal(n, "tables", n.Sh("nft list tables"), "")
	})
}
