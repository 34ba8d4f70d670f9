package netfilter

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// busyTable is a model of the kernel's dump: it comes in parts, resumes by
// count, and others commit between the parts.
type busyTable struct {
	*rand.Rand
	chains  [3][]uint64
	handles uint64
}

func (b *busyTable) insert() {
	chain := &b.chains[b.IntN(len(b.chains))]
	b.handles++
	*chain = slices.Insert(*chain, b.IntN(len(*chain)+1), b.handles)
}

func (b *busyTable) commit() {
	for range 1 + b.IntN(6) {
		if chain := &b.chains[b.IntN(len(b.chains))]; b.IntN(2) == 0 && len(*chain) > 0 {
			at := b.IntN(len(*chain))
			*chain = slices.Delete(*chain, at, at+1)
		} else {
			b.insert()
		}
	}
}

func (b *busyTable) items() (items []Attributes) {
	for name, chain := range b.chains {
		var before uint64
		for _, handle := range chain {
			items = append(items, marshal(Text(unix.NFTA_RULE_CHAIN, fmt.Sprint(name)), Uint64(unix.NFTA_RULE_HANDLE, handle), Uint64(unix.NFTA_RULE_POSITION, before)))
			before = handle
		}
	}
	return items
}

func (b *busyTable) dumpInto(s *merger) (whole bool) {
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
		table := busyTable{Rand: rand.New(rand.NewPCG(seed, 0))}
		for range table.IntN(50) {
			table.insert()
		}
		var s merger
		first := table.handles
		for whole := false; !whole; {
			whole = table.dumpInto(&s)
		}
		for name, chain := range table.chains {
			lasting := slices.DeleteFunc(slices.Clone(chain), func(handle uint64) bool { return handle > first })
			var got []uint64
			for _, l := range s.list {
				if l.Chain == fmt.Sprint(name) && slices.Contains(lasting, l.Handle) {
					got = append(got, l.Handle)
				}
			}
			if !slices.Equal(got, lasting) {
				t.Fatalf("seed %d, chain %d: got %v, want %v", seed, name, got, lasting)
			}
		}
	}
}

// fill makes a table whose chain "ours" has rules with the comments 0, 1 and so on.
func fill(n *testbed.Node, rules int) NFT {
	n.Helper()
	n.Sh(fmt.Sprintf(`nft 'add table ip t; add chain ip t ahead; add chain ip t ours'
		seq -f 'add rule ip t ours counter comment "%%g";' 0 %d | xargs -d '\n' -n 200 nft`, rules-1))
	return NFT{Conn: &Conn{}, Family: IPv4, Name: "t"}
}

func TestDumpMissesNoRuleWhileAnotherProcessWrites(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		const lasting = 1000
		table := fill(n, lasting)
		writer := n.Spawn([]string{"bash", "-ec", `while :; do
			handle=$(nft --echo --handle insert rule ip t ours counter | awk '/counter/ { print $NF }')
			nft "` + strings.Repeat("add rule ip t ahead counter;", 20) + `"
			nft delete rule ip t ours handle $handle
			nft flush chain ip t ahead
		done`})
		defer writer.Kill()

		// Until enough dumps were cut into, however slow the writer is.
		for cut := 0; cut < 40 && !n.Failed(); {
			s := merger{family: table.Family}
			n.Must(table.dump(n.Context(), table.Request(unix.NFT_MSG_GETRULE), s.restart, func(item Attributes, interrupted bool) bool {
				if interrupted {
					cut++
				}
				return s.add(item, interrupted)
			}))
			kept := slices.DeleteFunc(s.list, func(l *RawRule) bool { return l.Decode().Comment == "" })
			testbed.Equal(n, "lasting rules", len(kept), lasting)
			for i, l := range kept {
				if l.Decode().Comment != fmt.Sprint(i) {
					n.Fatalf("rule %s is in place %d", l.Decode().Comment, i)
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
