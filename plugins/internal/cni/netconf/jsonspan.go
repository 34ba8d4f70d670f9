package netconf

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// span is a JSON value and its place in a text that is known to be valid.
type span struct {
	start, end int
	raw        []byte
	// key and keyStart are set for a member of an object.
	key      string
	keyStart int
}

func rootSpan(text []byte) span {
	raw := bytes.TrimSpace(text)
	start := bytes.Index(text, raw)
	return span{start: start, end: start + len(raw), raw: raw}
}

func (v span) exists() bool { return v.raw != nil }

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
			at := int(decoder.InputOffset())
			key, _ := decoder.Token()
			child.key, child.keyStart = key.(string), v.start+at+bytes.IndexByte(v.raw[at:], '"')
		}
		var raw json.RawMessage
		_ = decoder.Decode(&raw) // the text is valid
		child.raw, child.end = raw, v.start+int(decoder.InputOffset())
		child.start = child.end - len(raw)
		children = append(children, child)
	}
	return children
}

// listMember finds one of a list's own keys. Of repeated ones the last counts.
func (v span) listMember(key string) (found span) {
	for _, member := range v.children('{') {
		if member.key == key {
			found = member
		}
	}
	return found
}

// pluginMember finds one of a plugin's keys, in any letter case. libcni sorts a
// plugin's keys before it decodes them, so the spelling that sorts last counts.
func (v span) pluginMember(key string) (found span) {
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

func splice(text []byte, start, end int, with string) []byte {
	return slices.Concat(text[:start], []byte(with), text[end:])
}

// withMember returns the text of an object that has other members too, with one
// member set to the JSON, or taken out if that is empty.
func withMember(object []byte, key, json string) []byte {
	root := rootSpan(object)
	members, old := root.children('{'), root.pluginMember(key)
	i := slices.IndexFunc(members, func(member span) bool { return member.start == old.start })
	switch {
	case i < 0 && json == "":
		return object
	case i < 0:
		end := members[len(members)-1].end
		return splice(object, end, end, `, "`+key+`": `+json)
	case json != "":
		return splice(object, old.start, old.end, json)
	case i == 0:
		return splice(object, old.keyStart, members[1].keyStart, "")
	}
	return splice(object, members[i-1].end, old.end, "")
}
