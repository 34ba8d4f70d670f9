package netconf

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// checkSyntax refuses text that is not a JSON object, and gives the line and column.
func checkSyntax(text []byte) error {
	err := json.Unmarshal(text, &struct{}{})
	syntax, isSyntax := errors.AsType[*json.SyntaxError](err)
	source := string(text)
	switch {
	case err == nil:
		return nil
	case !isSyntax:
		return errors.New("it is not a JSON object")
	case strings.HasPrefix(source, "\ufeff"), strings.HasPrefix(source, "\xff\xfe"), strings.HasPrefix(source, "\xfe\xff"):
		return errors.New(
			"line 1, column 1: it starts with a byte order mark, which runtimes refuse; save it as UTF-8 without one")
	}
	before := source[:max(syntax.Offset-1, 0)]
	column := 1 + utf8.RuneCountInString(before[strings.LastIndexByte(before, '\n')+1:])
	return fmt.Errorf("line %d, column %d: %w", 1+strings.Count(before, "\n"), column, err)
}
