package netfilter

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// busyChain is a model of the kernel's dump: it comes in parts, resumes by
// count, and others commit between the parts.
type busyChain struct {
	*rand.Rand
	chain   []uint64
	handles uint64
}

func (b *busyChain) insert() {
	b.handles++
	b.chain = slices.Insert(b.chain, b.IntN(len(b.chain)+1), b.handles)
}

func (b *busyChain) commit() {
	for range 1 + b.IntN(6) {
		if b.IntN(2) == 0 && len(b.chain) > 0 {
			at := b.IntN(len(b.chain))
			b.chain = slices.Delete(b.chain, at, at+1)
		} else {
			b.insert()
		}
	}
}

func (b *busyChain) items() (items []Attributes) {
	var before uint64
	for _, handle := range b.chain {
		items = append(items, marshal(Uint64(unix.NFTA_RULE_HANDLE, handle), Uint64(unix.NFTA_RULE_POSITION, before)))
		before = handle
	}
	return items
}

func (b *busyChain) dumpInto(s *merger) (whole bool) {
	s.restart()
	whole = true
	for sent, interrupted := 0, false; ; {
		items := b.items()
		if sent >= len(items) {
			return whole && !interrupted
		}
		for _, item := range items[sent:min(sent+1+b.IntN(12), len(items))] {
			whole, interrupted, sent = s.add(item, interrupted) && whole, false, sent+1
		}
		if interrupted = b.IntN(2) == 0; interrupted {
			b.commit()
		}
	}
}

func TestMergedListHasEachLastingRuleOnceAndInOrder(t *testing.T) {
	for seed := range uint64(3000) {
		table := busyChain{Rand: rand.New(rand.NewPCG(seed, 0))}
		for range table.IntN(50) {
			table.insert()
		}
		var s merger
		first := table.handles
		for whole := false; !whole; {
			whole = table.dumpInto(&s)
		}
		lasting := slices.DeleteFunc(table.chain, func(handle uint64) bool { return handle > first })
		var got []uint64
		for _, rule := range s.list {
			if slices.Contains(lasting, rule.Handle) {
				got = append(got, rule.Handle)
			}
		}
		if !slices.Equal(got, lasting) {
			t.Fatalf("seed %d: got %v, want %v", seed, got, lasting)
		}
	}
}

// fill makes a table whose chain "ours" has rules with the comments 0, 1 and so on.
func fill(n *testbed.Node, rules int) NFT {
	n.Helper()
	n.Sh(fmt.Sprintf(`nft 'add table ip t; add chain ip t ours'
		seq -f 'add rule ip t ours counter comment "%%g";' 0 %d | xargs -d '\n' -n 200 nft`, rules-1))
	return NFT{Conn: &Conn{}, Family: IPv4, Name: "t"}
}

func TestDumpMissesNoRuleWhileAnotherProcessWrites(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const lasting = 1000
		table := fill(n, lasting)
		writer := n.Spawn([]string{"bash", "-ec", `while :; do
			handle=$(nft --echo --handle insert rule ip t ours counter | awk '/counter/ { print $NF }')
			nft delete rule ip t ours handle $handle
		done`})
		defer writer.Kill()

		// Until enough reads have met a commit, however slow the writer is.
		for met := 0; met < 40 && !n.Failed(); {
			pinned, err := table.Pin()
			n.Must(err)
			rules, err := pinned.RawRules(n.Context(), "ours", nil)
			n.Must(err)
			if pinned.ChangedSincePin() != nil {
				met++
			}
			kept := slices.DeleteFunc(rules, func(rule *RawRule) bool { return rule.Comment() == "" })
			testbed.Equal(n, "lasting rules", len(kept), lasting)
			for i, l := range kept {
				if l.Comment() != fmt.Sprint(i) {
					n.Fatalf("rule %s is in place %d", l.Comment(), i)
				}
			}
			testbed.Equal(n, "the writer runs", n.Running("while :; do"), true)
		}
	})
}

func TestLongDumpEndsAtTheDeadline(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		table := fill(n, itemsPerDeadlineCheck+1)
		ended, cancel := context.WithCancel(n.Context())
		cancel()

		_, err := table.Chain(ended, "ours")
		testbed.Equal(n, "a timeout", cause.Is(err, cause.CommandTimeout), true)
		chain, err := table.Chain(n.Context(), "ours")
		n.Must(err)
		testbed.Equal(n, "rules in the next dump", len(chain.Rules), itemsPerDeadlineCheck+1)
	})
}

func TestChainListHasEachLastingChainOnce(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		// Each of the model's lists is a table's chains, to which the kernel only appends.
		var tables [3][]uint64
		var handles uint64
		commit := func(deletions bool) {
			for range 1 + random.IntN(6) {
				if chains := &tables[random.IntN(3)]; deletions && len(*chains) > 0 && random.IntN(2) == 0 {
					at := random.IntN(len(*chains))
					*chains = slices.Delete(*chains, at, at+1)
				} else {
					handles++
					*chains = append(*chains, handles)
				}
			}
		}
		for range random.IntN(20) {
			commit(false)
		}
		first, list := handles, chainList{next: map[chainKey]listedChain{}}
		var got []Attributes
		for complete := false; !complete; got, complete = list.of("1") {
			list.last = chainKey{}
			for sent, interrupted := 0, false; ; {
				var items []Attributes
				for name, chains := range tables {
					for _, handle := range chains {
						items = append(items, marshal(Text(unix.NFTA_CHAIN_TABLE, fmt.Sprint(name)), Uint64(unix.NFTA_CHAIN_HANDLE, handle)))
					}
				}
				if sent >= len(items) {
					if !interrupted {
						list.end()
					}
					break
				}
				for _, item := range items[sent:min(sent+1+random.IntN(12), len(items))] {
					list.add(item, interrupted)
					sent, interrupted = sent+1, false
				}
				if interrupted = random.IntN(2) == 0; interrupted {
					commit(true)
				}
			}
		}
		lasting := slices.DeleteFunc(tables[1], func(handle uint64) bool { return handle > first })
		var found []uint64
		for _, item := range got {
			if handle := item.Get(unix.NFTA_CHAIN_HANDLE).Number(); slices.Contains(lasting, handle) {
				found = append(found, handle)
			}
		}
		if !slices.Equal(found, lasting) {
			t.Fatalf("seed %d: got %v, want %v", seed, found, lasting)
		}
	}
}

func TestChainsAreListedWhileAnotherProcessWrites(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const lasting = 3000
		n.Sh(fmt.Sprintf(`nft add table ip ahead; nft add table ip t; seq -f 'add chain ip t c%%g;' %d | xargs -d '\n' -n 500 nft`, lasting))
		writer := n.Spawn([]string{"bash", "-ec", `while :; do
			nft "$(seq -f 'add chain ip ahead c%g;' 20)"
			nft "$(seq -f 'delete chain ip ahead c%g;' 20)"
		done`})
		defer writer.Kill()

		table := NFT{Conn: &Conn{}, Family: IPv4, Name: "t"}
		for met := 0; met < 20 && !n.Failed(); {
			pinned, err := table.Pin()
			n.Must(err)
			names, err := pinned.Names(n.Context())
			n.Must(err)
			if pinned.ChangedSincePin() != nil {
				met++
			}
			testbed.Equal(n, "chains", len(names), lasting)
			testbed.Equal(n, "the writer runs", n.Running("while :; do"), true)
		}
	})
}
