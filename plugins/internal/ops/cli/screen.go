package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// colour is an ANSI attribute.
type colour string

const (
	plain  colour = ""
	bold   colour = "1"
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
)

// screen is the standard output.
type screen struct {
	// width is zero unless it is a terminal.
	width   int
	colours bool
}

func detectScreen() screen {
	size, err := unix.IoctlGetWinsize(unix.Stdout, unix.TIOCGWINSZ)
	if err != nil {
		return screen{}
	}
	return screen{int(size.Col), os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// paint makes any text safe to print, and gives it a colour on a terminal.
func (s screen) paint(c colour, text string) string {
	if text = printable(text); !s.colours || c == plain {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

// paragraph prints a label and a text, which a terminal gets folded at its width.
func (s screen) paragraph(label, text string) { s.continued(0, label, text) }

// continued is paragraph for a line of which some columns are already printed.
func (s screen) continued(column int, label, text string) {
	line, indent := label, strings.Repeat(" ", column+len(label))
	for i, word := range words(printable(text)) {
		switch {
		case i == 0:
			line += word
		case s.width > 0 && column+len(line)+1+len(word) > s.width:
			fmt.Println(line)
			column, line = 0, indent+word
		default:
			line += " " + word
		}
	}
	fmt.Println(line)
}

// words keeps a command in backquotes whole, so that it can be pasted.
func words(text string) (all []string) {
	for word := range strings.SplitSeq(text, " ") {
		if last := len(all) - 1; last >= 0 && strings.Count(all[last], "`")%2 == 1 {
			all[last] += " " + word
		} else {
			all = append(all, word)
		}
	}
	return all
}

// row is a line of a table. Only its last cell has a colour, whose codes would upset the widths.
type row struct {
	cells []string
	last  colour
}

func (s screen) table(rows []row) {
	aligned := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range rows {
		last := len(r.cells) - 1
		for _, cell := range r.cells[:last] {
			fmt.Fprint(aligned, printable(cmp.Or(cell, "-")), "\t")
		}
		fmt.Fprintln(aligned, s.paint(r.last, r.cells[last]))
	}
	aligned.Flush()
}

func printJSON[T any](value T) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// printable escapes what a terminal would obey. Names come from pods and from rules that anybody wrote.
func printable(text string) string { return escape(text, "") }

// printableLines is printable for a text whose line breaks and tabs are meant.
func printableLines(text string) string { return escape(strings.TrimRight(text, "\n"), "\n\t") }

func escape(text, keep string) string {
	var safe strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) || strings.ContainsRune(keep, r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// tense makes an action's kind into the first words of its line.
func tense(verb string, dryRun bool, failure *cause.Error) (string, colour) {
	switch {
	case failure != nil:
		return "could not " + verb, red
	case verb == "keep":
		return "kept", yellow
	case dryRun:
		return "would " + verb, plain
	case verb == "copy":
		return "copied", green
	}
	return strings.TrimSuffix(verb, "e") + "ed", green
}
