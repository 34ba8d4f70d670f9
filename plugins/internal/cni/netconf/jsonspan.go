package netconf

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// span is a JSON value and its place in a text that is known to be valid.
type span struct {
	start int
	raw   json.RawMessage
	// key is set for a member of an object.
	key string
}

func rootSpan(text []byte) span {
	raw := bytes.TrimSpace(text)
	return span{start: bytes.Index(text, raw), raw: raw}
}

// children returns an object's members or an array's elements, whichever the
// opening bracket asks for. Any other value has none.
func (v span) children(opening json.Delim) (children []span) {
	decoder := json.NewDecoder(bytes.NewReader(v.raw))
	if first, _ := decoder.Token(); first != opening {
		return nil
	}
	for decoder.More() {
		var child span
		if opening == '{' {
			key, _ := decoder.Token()
			child.key = key.(string)
		}
		_ = decoder.Decode(&child.raw) // the text is valid
		child.start = v.start + int(decoder.InputOffset()) - len(child.raw)
		children = append(children, child)
	}
	return children
}

// member finds a key, in any letter case. libcni sorts a
// plugin's keys before it decodes them, so the spelling that sorts last counts.
func (v span) member(key string) (found span) {
	for _, member := range v.children('{') {
		if strings.EqualFold(member.key, key) && member.key >= found.key {
			found = member
		}
	}
	return found
}

// text is empty unless the value is a string.
func (v span) text() (text string) {
	_ = json.Unmarshal(v.raw, &text)
	return text
}

// compact is empty for a value that does not exist.
func (v span) compact() string {
	var line bytes.Buffer
	_ = json.Compact(&line, v.raw)
	return line.String()
}

// replacedIn returns the text that the value is in, with another value in its place.
func (v span) replacedIn(text, value []byte) []byte {
	return slices.Concat(text[:v.start], value, text[v.start+len(v.raw):])
}

// withMember returns the text of an object that has other members too, with one member set to the JSON, if there is any.
func withMember(object []byte, key, json string) []byte {
	root := rootSpan(object)
	old := root.member(key)
	switch {
	case json == "" || json == old.compact():
		return object
	case old.raw != nil:
		return old.replacedIn(object, []byte(json))
	}
	members := root.children('{')
	last := members[len(members)-1]
	return last.replacedIn(object, fmt.Appendf(nil, "%s, %q: %s", last.raw, key, json))
}
