package iptables

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func TestWordsAreQuotedOnlyIfTheyMustBe(t *testing.T) {
	for word, want := range map[string]string{
		"-A": `-A`, "!": `!`, "10.0.0.0/8": `10.0.0.0/8`, "a b": `"a b"`, `a"b`: `"a\"b"`, `a\`: `"a\\"`, "it's": `"it's"`, "#x": `"#x"`, "é": `"é"`,
	} {
		var s script
		if s.command(word); string(s.text) != want+"\n" || s.err != nil {
			t.Errorf("%q: got %q, %v; want %s", word, s.text, s.err, want)
		}
	}
}

func TestWordThatCannotBeQuotedFailsTheTransaction(t *testing.T) {
	for _, word := range []string{"", "a\n-F", "a\rb", "a\x00", "a\tb", strings.Repeat("a", longestWord+1)} {
		var tr transaction
		tr.command("-A", word)
		if err := tr.Commit(t.Context()); !cause.Is(err, cause.InvalidConfig) {
			t.Errorf("%.20q: got %v", word, err)
		}
	}
}

func TestListingIsSplitAsRestoreWould(t *testing.T) {
	for listing, want := range map[string][][]string{
		"":                        nil,
		"-N A\n\n-A  A -j B":      {{"-N", "A"}, {"-A", "A", "-j", "B"}},
		`-A "a \"b\" \\ it\'s" c`: {{"-A", `a "b" \ it's`, "c"}},
		"-A \"a\n-A b\" c\n":      {{"-A", "a\n-A b", "c"}},
		"-N A\n-A \"unfinished":   {{"-N", "A"}},
	} {
		if got := parseListing(listing); !reflect.DeepEqual(got, want) {
			t.Errorf("%q: got %q, want %q", listing, got, want)
		}
	}
}

// A word is refused, or it stays one word on one line.
func FuzzQuoting(f *testing.F) {
	for _, seed := range []string{"plain", "a b", `" -j ACCEPT "`, `\`, `\"`, "a\nCOMMIT", "!", "'", "\xff", "\u0085"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, word string) {
		var s script
		if s.command("-A", word, "end"); s.err != nil {
			if word != "" && len(word) <= longestWord && !strings.ContainsFunc(word, unicode.IsControl) {
				t.Errorf("%q was refused", word)
			}
			return
		}
		text := string(s.text)
		if got := parseListing(text); strings.Count(text, "\n") != 1 || len(got) != 1 || !slices.Equal(got[0], []string{"-A", word, "end"}) {
			t.Errorf("%q was written as %q, and read as %q", word, text, got)
		}
	})
}

// What is read from a listing is written back as the same commands, or refused.
func FuzzListing(f *testing.F) {
	f.Add("-N CNI-HOSTPORT-DNAT\n" + `-A CNI-HOSTPORT-DNAT ! -d 192.0.2.9/32 -p tcp -m comment --comment "dnat name: \"pods\" id: \"c\"" -j CNI-DN-1`)
	f.Add(`-A A --comment "it\'s" "" a\b "unfinished\`)
	f.Fuzz(func(t *testing.T, listing string) {
		commands := parseListing(listing)
		var s script
		for _, words := range commands {
			s.command(words...)
		}
		if again := parseListing(string(s.text)); s.err == nil && !reflect.DeepEqual(again, commands) {
			t.Errorf("%q became %q", commands, again)
		}
	})
}
