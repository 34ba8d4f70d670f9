package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Conditions become part of a rule that root writes, and may come from a tenant.
// So they may only match: nothing that acts on a packet, runs a program, or
// starts another command.

const (
	maxConditionLength = 1000
	maxConditionWords  = 200
)

// conditions returns the words, and the engine whose language they are in.
func (v value) conditions(key string) ([]string, hostport.Engine, error) {
	words, err := decode[[]string](v, key, "a list of strings")
	if len(words) == 0 {
		return nil, "", err
	}
	engine, checkSyntax := hostport.EngineNftables, checkNft
	if strings.HasPrefix(words[0], "-") || strings.HasPrefix(words[0], "!") {
		engine, checkSyntax = hostport.EngineIptables, checkIptables
	}
	problem := checkText(words)
	if problem == "" {
		problem = checkSyntax(words)
	}
	if problem != "" {
		return nil, "", v.invalid(key, problem)
	}
	return words, engine, nil
}

func checkText(words []string) string {
	for _, word := range words {
		if word == "" || len(word) > maxConditionLength || strings.ContainsFunc(word, unicode.IsControl) {
			return fmt.Sprintf("each word must be one line of 1 to %d bytes, with no control character", maxConditionLength)
		}
	}
	if len(words) > maxConditionWords {
		return fmt.Sprintf("must not have over %d words", maxConditionWords)
	}
	return ""
}

func notAMatch(word string) string {
	return fmt.Sprintf("conditions may only match, and %.40q does something else", word)
}

// iptablesActions are iptables' own long options, but for those that match. With
// "ipv4" or "ipv6", iptables-restore drops a rule of the other family in silence.
var iptablesActions = []string{
	"append", "check", "compat", "delete", "delete-chain", "exact", "flush", "goto", "help", "insert", "ipv4", "ipv6",
	"jump", "line-numbers", "list", "list-rules", "modprobe", "new-chain", "numeric", "policy", "rename-chain", "replace",
	"set-counters", "table", "verbose", "version", "wait", "wait-interval", "zero",
}

func checkIptables(words []string) string {
	for _, word := range words {
		switch long, isLong := strings.CutPrefix(word, "--"); {
		case word == "--pol" && slices.Contains(words, "policy"): // the IPsec match's, and no abbreviation
		case isLong:
			// iptables takes any abbreviation of an option.
			name, _, _ := strings.Cut(long, "=")
			if slices.ContainsFunc(iptablesActions, func(action string) bool { return strings.HasPrefix(action, name) }) {
				return notAMatch(word)
			}
		case len(word) < 2 || word[0] != '-' || word == "-f":
		case strings.IndexByte("sdiopm", word[1]) < 0:
			return notAMatch(word)
		}
	}
	return ""
}

// nftActions are the keywords without which no statement can be written.
var nftActions = []string{
	"accept", "add", "comment", "continue", "define", "delete", "dnat", "drop", "dup", "flow", "fwd", "goto", "include",
	"jump", "log", "masquerade", "meter", "notrack", "queue", "redirect", "reject", "reset", "return", "set", "snat",
	"synproxy", "to", "tproxy", "update", "vmap",
}

func checkNft(words []string) string {
	pieces := strings.Split(strings.Join(words, " "), `"`)
	var code string
	for i, piece := range pieces {
		if at := strings.IndexAny(piece, `;#\$`); at >= 0 {
			return notAMatch(piece[at : at+1])
		}
		if i%2 == 0 {
			code += piece + " "
		}
	}
	if len(pieces)%2 == 0 || !isBalanced(code) {
		return "its quotes and braces must come in pairs"
	}
	onStatus := false
	for _, token := range strings.FieldsFunc(code, func(r rune) bool { return strings.ContainsRune(" ,{}()", r) }) {
		onStatus = onStatus || token == "status"
		if isNftAction(token) && (!onStatus || token != "dnat" && token != "snat") { // "ct status dnat" is a match
			return notAMatch(token)
		}
	}
	return ""
}

func isBalanced(code string) bool {
	depth := 0
	for _, r := range code {
		switch r {
		case '{':
			depth++
		case '}':
			if depth--; depth < 0 {
				return false
			}
		}
	}
	return depth == 0
}

// isNftAction allows for nft needing no space between two words: "80drop" is two.
func isNftAction(token string) bool {
	address, _, _ := strings.Cut(token, "/")
	if _, err := netip.ParseAddr(address); err == nil && !strings.Contains(address, "%") {
		token = token[len(address):]
	}
	if isNftName(strings.TrimPrefix(token, "@")) {
		return slices.Contains(nftActions, token)
	}
	afterNumber := strings.ContainsAny(token, "0123456789:")
	for _, word := range strings.FieldsFunc(token, func(r rune) bool { return !unicode.IsLetter(r) && r != '_' }) {
		if slices.ContainsFunc(nftActions, func(action string) bool { return word == action || afterNumber && strings.HasSuffix(word, action) }) {
			return true
		}
	}
	return false
}

// isNftName reports whether nft reads the whole token as one word.
func isNftName(token string) bool {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	return strings.IndexAny(token, letters) == 0 && strings.Trim(token, letters+"0123456789_.-") == ""
}
