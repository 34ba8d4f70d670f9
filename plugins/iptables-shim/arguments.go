package main

import (
	"slices"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// arguments are a command line, with the parts taken out that are done here.
type arguments struct {
	rest []string
	// input and output are file operands.
	input, output string
	readsStdin    bool
	// boundsItsWait is true if the caller said for how long to wait. That is
	// passed on, and nothing is added to it.
	boundsItsWait bool
}

// takeValues are the options whose value could be mistaken for a wait flag or a file.
var takeValues = map[xtables.Tool][]string{
	xtables.Plain:   {"--comment", "--log-prefix", "--nflog-prefix", "--string"},
	xtables.Save:    {"-t", "--table", "-M", "--modprobe"},
	xtables.Restore: {"-T", "--table", "-M", "--modprobe"},
}

func parseArguments(tool xtables.Tool, words []string) (a arguments) {
	a.readsStdin = tool == xtables.Restore
	if tool != xtables.Plain {
		words = spellOut(words)
	}
	var operands []string
	// Old versions refuse a second wait flag, so an endless one gives way to ours.
	var waits []string
	for len(words) > 0 {
		word, taken := words[0], 1
		name, value, attached := splitOption(word)
		takeNext := func() {
			if !attached && len(words) > 1 {
				value, taken = words[1], 2
			}
		}
		switch {
		case name == "-w" && (!attached || isNumber(value)), name == "--wait":
			if len(words) > 1 && isNumber(words[1]) {
				takeNext()
			}
			waits, a.boundsItsWait = append(waits, words[:taken]...), a.boundsItsWait || value != ""
		case name == "-W", name == "--wait-interval":
			takeNext()
			waits = append(waits, words[:taken]...)
		case tool == xtables.Save && (name == "-f" || name == "--file") && (attached || len(words) > 1):
			takeNext()
			a.output = value
		case tool == xtables.Restore && !strings.HasPrefix(word, "-"):
			operands = append(operands, word)
		default:
			if slices.Contains(takeValues[tool], name) {
				takeNext()
			}
			a.readsStdin = a.readsStdin && !slices.Contains([]string{"-h", "--help", "-V", "--version"}, name)
			a.rest = append(a.rest, words[:taken]...)
		}
		words = words[taken:]
	}
	if len(operands) == 1 {
		a.input = operands[0]
	} else if len(operands) > 1 { // iptables-restore refuses them
		a.rest, a.readsStdin = append(a.rest, operands...), false
	}
	if a.boundsItsWait {
		a.rest = append(waits, a.rest...)
	}
	return a
}

// spellOut undoes the shorthands of save and restore: "-cf x" and "--fi x". A file
// that went unseen would be opened in the host's mount namespace.
func spellOut(words []string) (spelled []string) {
	for _, word := range words {
		name, value, attached := splitOption(word)
		for attached && !strings.HasPrefix(word, "--") && !strings.ContainsAny(name, "fMtTwW") {
			spelled, word = append(spelled, name), "-"+value
			name, value, attached = splitOption(word)
		}
		for _, long := range []string{"--file", "--table", "--modprobe"} {
			if len(name) > 2 && name != "--t" && strings.HasPrefix(long, name) { // --t may be --test
				word = long + word[len(name):]
			}
		}
		spelled = append(spelled, word)
	}
	return spelled
}

// splitOption parts "--wait=5" and "-w5".
func splitOption(word string) (name, value string, attached bool) {
	switch {
	case strings.HasPrefix(word, "--"):
		return strings.Cut(word, "=")
	case strings.HasPrefix(word, "-") && len(word) > 2:
		return word[:2], word[2:], true
	}
	return word, "", false
}

func isNumber(word string) bool {
	_, err := strconv.ParseUint(word, 10, 32)
	return err == nil
}
