package iptables

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// longestWord is a little under what iptables-restore takes as one argument.
const longestWord = 1000

// script is commands for iptables-restore, one to a line.
type script struct {
	text []byte
	// err is set by the first word that cannot be quoted.
	err error
}

func (s *script) command(words ...string) {
	s.words(words...)
	s.end()
}

// emptyChain creates a chain or flushes it. A declaration would do either, but iptables-nft 1.8.4 misreads one.
func (s *script) emptyChain(name string, exists bool) {
	if exists {
		s.command("-F", name)
	} else {
		s.command("-N", name)
	}
}

// end takes the place of the space after the last word.
func (s *script) end() { s.text = append(bytes.TrimSuffix(s.text, []byte(" ")), '\n') }

var escaper = strings.NewReplacer(`"`, `\"`, `\`, `\\`)

// words quotes if it must. Nothing can quote a newline: it starts a command even inside quotes.
func (s *script) words(words ...string) {
	for _, word := range words {
		plain := true
		for i := range len(word) {
			plain = plain && word[i] > '\'' && word[i] != '\\' && word[i] < 0x7f
		}
		switch {
		case word == "" || len(word) > longestWord || !plain && strings.ContainsFunc(word, unicode.IsControl):
			s.err = cause.New(cause.InvalidConfig, fmt.Sprintf("%.80q cannot be written in an iptables rule", word))
		case plain || word == "!":
			s.text = append(s.text, word...)
		default:
			s.text = fmt.Appendf(s.text, `"%s"`, escaper.Replace(word))
		}
		s.text = append(s.text, ' ')
	}
}

// rule writes a command about a rule. Matches are in the order of stock's, which
// counts when iptables compares two rules.
func (s *script) rule(r netfilter.Rule, conditions []string, command ...string) {
	s.words(command...)
	if r.Source.IsValid() {
		s.text = append(r.Source.AppendTo(append(s.text, "-s "...)), ' ')
	}
	if r.Dest.IsValid() {
		s.text = append(r.Dest.AppendTo(append(s.text, "-d "...)), ' ')
	}
	if r.Protocol != 0 {
		s.words("-p", hostport.Protocol(r.Protocol).String())
	}
	if r.FirstPort != 0 {
		s.words("-m", hostport.Protocol(r.Protocol).String(), "--dport", strconv.Itoa(int(r.FirstPort)))
	}
	if r.Comment != "" {
		s.words("-m", "comment", "--comment", r.Comment)
	}
	if r.Multiport[0] != 0 {
		s.words("-m", "multiport", "--dports")
		for _, port := range r.Multiport {
			if port != 0 {
				s.text = append(strconv.AppendUint(s.text, uint64(port), 10), ',')
			}
		}
		s.text[len(s.text)-1] = ' '
	}
	if r.SourceType == netfilter.NotLocal {
		s.words("-m", "addrtype", "!", "--src-type", "LOCAL")
	}
	if r.DestType == netfilter.Local {
		s.words("-m", "addrtype", "--dst-type", "LOCAL")
	}
	if r.MarkBits != 0 {
		s.words("-m", "mark", "--mark", fmt.Sprintf("%#x/%#[1]x", r.MarkBits))
	}
	s.words(conditions...)
	s.words("-j", r.Target)
	switch r.Target {
	case netfilter.DNAT:
		s.text = append(r.To.AppendTo(append(s.text, "--to-destination "...)), ' ')
	case netfilter.Mark:
		s.words("--set-xmark", fmt.Sprintf("%#x/%#[1]x", r.SetBits))
	}
	s.end()
}

// parseListing splits what `iptables -S` printed into commands, and those into
// words, as iptables-restore would.
func parseListing(listing string) (commands [][]string) {
	var command []string
	var word []byte
	quoted, escaped := false, false
	for _, c := range []byte(listing + "\n") {
		switch {
		case escaped:
			word, escaped = append(word, c), false
		case quoted && c == '\\':
			escaped = true
		case c == '"':
			quoted = !quoted
		case quoted || c != ' ' && c != '\n':
			word = append(word, c)
		default:
			if len(word) > 0 {
				command, word = append(command, string(word)), nil
			}
			if c == '\n' && command != nil {
				commands, command = append(commands, command), nil
			}
		}
	}
	return commands
}
