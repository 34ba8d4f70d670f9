package netconf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"
)

// checkSyntax refuses text that is not a JSON object, and gives the line and column.
func checkSyntax(text []byte) error {
	err := json.Unmarshal(text, &struct{}{})
	syntax, isSyntax := errors.AsType[*json.SyntaxError](err)
	switch {
	case err == nil:
		return nil
	case !isSyntax:
		return errors.New("it is not a JSON object")
	case bytes.HasPrefix(text, []byte("\ufeff")), bytes.HasPrefix(text, []byte("\xff\xfe")), bytes.HasPrefix(text, []byte("\xfe\xff")):
		return errors.New("line 1, column 1: it starts with a byte order mark, which runtimes refuse; save it as UTF-8 without one")
	}
	before := text[:max(syntax.Offset-1, 0)]
	column := 1 + utf8.RuneCount(before[bytes.LastIndexByte(before, '\n')+1:])
	return fmt.Errorf("line %d, column %d: %w", 1+bytes.Count(before, []byte("\n")), column, err)
}
