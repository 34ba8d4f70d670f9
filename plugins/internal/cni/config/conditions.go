package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Conditions become part of a rule that root writes, and may come from a tenant.
// So they may only match, count and log: nothing that changes a packet or its
// fate, runs a program, or starts another command.

const (
	// maxConditionsSize bounds a list's JSON, before that is decoded.
	maxConditionsSize = 48 << 10
	// iptables-restore takes 255 arguments in a line, of 1,023 bytes each.
	maxIptablesWords      = 200
	maxIptablesWordLength = 1000
)

// conditions returns the words to write, and the engine whose language they are
// in. familyFlags are iptables' names for the key's own family.
func (v value) conditions(key string, familyFlags ...string) ([]string, hostport.Engine, error) {
	if len(v) > maxConditionsSize {
		return nil, "", v.invalid(key, fmt.Sprintf("must not be over %d KiB", maxConditionsSize>>10))
	}
	words, err := decode[[]string](v, key, "a list of strings")
	if strings.TrimSpace(strings.Join(words, "")) == "" {
		return nil, "", err
	}
	engine, problem := hostport.EngineIptables, ""
	if strings.IndexAny(words[0], "-!") == 0 {
		words, problem = parseIptables(words, familyFlags)
	} else {
		engine = hostport.EngineNftables
		words, problem = parseNft(words)
	}
	if strings.ContainsFunc(strings.Join(words, ""), unicode.IsControl) {
		problem = "each word must be one line, with no control character"
	}
	if problem != "" {
		return nil, "", v.invalid(key, problem)
	}
	return words, engine, nil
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

// matchOptions are spelled like the abbreviation of an action, but belong to these matches.
var matchOptions = map[string][]string{"--pol": {"policy"}, "--set": {"recent", "set", "connlabel"}}

func parseIptables(words, familyFlags []string) (kept []string, problem string) {
	if len(words) > maxIptablesWords {
		return nil, fmt.Sprintf("must not have over %d words", maxIptablesWords)
	}
	for len(words) > 0 {
		word, taken := words[0], 1
		switch idle := idleWords(words, familyFlags); {
		case idle > 0:
			taken = idle
		case len(words) > 3 && slices.Equal(words[:3], []string{"-m", "comment", "--comment"}):
			// Its text may look like an option.
			kept, taken = append(kept, "-m", "comment", "--comment", cmp.Or(strings.ReplaceAll(words[3], "\t", " "), " ")), 4
		case isIptablesAction(word, kept):
			return nil, notAMatch(word)
		default:
			kept = append(kept, word)
		}
		words = words[taken:]
	}
	if slices.ContainsFunc(kept, func(word string) bool { return word == "" || len(word) > maxIptablesWordLength }) {
		return nil, fmt.Sprintf("each word must have 1 to %d bytes", maxIptablesWordLength)
	}
	return kept, ""
}

// idleWords counts the first words if they are a flag that adds nothing to the
// rule. The iptables command takes those, and iptables-restore does not.
func idleWords(words, familyFlags []string) int {
	flag, next := words[0], ""
	if len(words) > 1 {
		next = words[1]
	}
	_, notNumber := strconv.Atoi(next)
	switch {
	case (flag == "-t" || flag == "--table") && next == "nat",
		slices.Contains([]string{"-w", "--wait", "-W", "--wait-interval"}, flag) && notNumber == nil:
		return 2
	case slices.Contains(familyFlags, flag), slices.Contains([]string{"-v", "--verbose", "-w", "--wait"}, flag):
		return 1
	}
	return 0
}

func isIptablesAction(word string, earlier []string) bool {
	long, isLong := strings.CutPrefix(word, "--")
	if !isLong {
		return len(word) > 1 && word[0] == '-' && word != "-f" && strings.IndexByte("sdiopm", word[1]) < 0
	}
	if slices.ContainsFunc(matchOptions[word], func(match string) bool { return loads(earlier, match) }) {
		return false
	}
	name, _, _ := strings.Cut(long, "=") // iptables takes any abbreviation of an option
	return slices.ContainsFunc(iptablesActions, func(action string) bool { return strings.HasPrefix(action, name) })
}

// loads reports whether the words have "-m match", in any of its spellings.
func loads(words []string, match string) bool {
	line := " " + strings.Join(words, " ") + " "
	flags := []string{"-m ", "-m", "--match ", "--match="}
	return slices.ContainsFunc(flags, func(flag string) bool { return strings.Contains(line, " "+flag+match+" ") })
}

// nftActions are the keywords without which no statement that acts can be written.
var nftActions = []string{
	"accept", "comment", "continue", "define", "dnat", "drop", "dup", "flow", "fwd", "goto", "include", "jump", "masquerade",
	"notrack", "queue", "redirect", "reject", "reset", "return", "set", "snat", "synproxy", "to", "tproxy", "vmap",
}

// parseNft leaves out blank words and tabs, which nft reads as spaces.
func parseNft(words []string) (kept []string, problem string) {
	for _, word := range words {
		if word = strings.ReplaceAll(word, "\t", " "); strings.Trim(word, " ") != "" {
			kept = append(kept, word)
		}
	}
	return kept, checkNft(kept)
}

func checkNft(words []string) string {
	pieces := strings.Split(strings.Join(words, " "), `"`)
	var code string
	for i, piece := range pieces {
		forbidden := `\$`
		if isQuoted := i%2 == 1; !isQuoted {
			code, forbidden = code+piece+" ", forbidden+";#"
		}
		if at := strings.IndexAny(piece, forbidden); at >= 0 {
			return notAMatch(piece[at : at+1])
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
	// A name is read as one word.
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	name := strings.TrimPrefix(token, "@")
	if strings.IndexAny(name, letters) == 0 && strings.Trim(name, letters+"0123456789_.-") == "" {
		return slices.Contains(nftActions, token)
	}
	afterNumber := strings.ContainsAny(token, "0123456789:")
	for _, word := range strings.FieldsFunc(token, func(r rune) bool { return !unicode.IsLetter(r) && r != '_' }) {
		spells := func(action string) bool { return word == action || afterNumber && strings.HasSuffix(word, action) }
		if slices.ContainsFunc(nftActions, spells) {
			return true
		}
	}
	return false
}
