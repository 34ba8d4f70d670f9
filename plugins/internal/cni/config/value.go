package config

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// value is a key's JSON; nil if the key is absent or null.
type value []byte

// UnmarshalJSON implements json.Unmarshaler.
func (v *value) UnmarshalJSON(text []byte) error {
	if *v = nil; string(text) != "null" {
		*v = slices.Clone(text)
	}
	return nil
}

// scalar is a value that a later null under the same key leaves alone.
type scalar struct{ value }

// UnmarshalJSON implements json.Unmarshaler.
func (s *scalar) UnmarshalJSON(text []byte) error {
	if string(text) == "null" {
		return nil
	}
	return s.value.UnmarshalJSON(text)
}

// object is a value whose members add up if its key occurs twice, as they do for
// stock. A runtime adds "runtimeConfig" even beside a conflist's "RuntimeConfig".
type object struct{ scalar }

// UnmarshalJSON implements json.Unmarshaler.
func (o *object) UnmarshalJSON(text []byte) error {
	switch {
	case !hasMembers(o.value) || text[0] != '{':
		return o.scalar.UnmarshalJSON(text)
	case hasMembers(text):
		o.value[len(o.value)-1] = ','
		o.value = append(o.value, text[1:]...)
	}
	return nil
}

func hasMembers(text []byte) bool {
	inside, isObject := bytes.CutPrefix(text, []byte("{"))
	return isObject && len(bytes.TrimSpace(inside)) > len("}")
}

// String shows the value on one short line, with nothing that a terminal would obey.
func (v value) String() string {
	const longest = 120
	var compact bytes.Buffer
	if json.Compact(&compact, v) != nil {
		return "(absent)"
	}
	var shown strings.Builder
	for _, r := range compact.String() {
		switch {
		case shown.Len() >= longest:
			return shown.String() + "..."
		case strconv.IsPrint(r):
			shown.WriteRune(r)
		default:
			fmt.Fprintf(&shown, `\u%04x`, r)
		}
	}
	return shown.String()
}

// invalid names the key and the value, and says what is wrong.
func (v value) invalid(key, problem string) error {
	return cause.New(cause.InvalidConfig, fmt.Sprintf("%s %s: %s", key, v, problem))
}

// decode returns the zero T for an absent key.
func decode[T any](v value, key, wanted string) (decoded T, err error) {
	if v != nil && json.Unmarshal(v, &decoded) != nil {
		var zero T
		return zero, v.invalid(key, "must be "+wanted)
	}
	return decoded, nil
}

// eachObject decodes a list one item at a time, so that a long list of nonsense is
// refused at its start and not after it has filled the memory.
func eachObject[T any](list value, key string, use func(index int, item T) error) error {
	if list == nil {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(list))
	if start, _ := decoder.Token(); start != json.Delim('[') {
		return list.invalid(key, "must be a list")
	}
	for i := 0; decoder.More(); i++ {
		var item T
		if decoder.Decode(&item) != nil {
			return list.invalid(key, fmt.Sprintf("item %d must be an object, with values of the right types", i))
		}
		if err := use(i, item); err != nil {
			return err
		}
	}
	return nil
}

func (v value) text(key string) (string, error) { return decode[string](v, key, "a string") }

func (v value) flag(key string, fallback bool) (bool, error) {
	if v == nil {
		return fallback, nil
	}
	return decode[bool](v, key, "true or false")
}

func (v value) number(key string, least, most int) (int, error) {
	number, err := strconv.Atoi(string(v))
	if err != nil || number < least || number > most {
		return 0, v.invalid(key, fmt.Sprintf("must be a whole number from %d to %d", least, most))
	}
	return number, nil
}

// oneOf takes a choice in any letter case. It returns "" for an absent key.
func oneOf[T ~string](v value, key string, choices ...T) (T, error) {
	if v == nil {
		return "", nil
	}
	given, _ := v.text(key)
	var quoted []string
	for _, choice := range choices {
		if strings.EqualFold(given, string(choice)) {
			return choice, nil
		}
		quoted = append(quoted, strconv.Quote(string(choice)))
	}
	last := len(quoted) - 1
	return "", v.invalid(key, "must be "+strings.Join(quoted[:last], ", ")+" or "+quoted[last])
}
