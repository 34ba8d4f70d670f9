package netconf

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// ChangeKind is what a change does to a plugin.
type ChangeKind string

// The kinds.
const (
	// Retype turns the type portmap into portmap-shim.
	Retype ChangeKind = "retype"
	// Wrap makes the plugin the delegate of iptables-shim.
	Wrap ChangeKind = "wrap"
)

// Change is one change to one plugin.
type Change struct {
	Kind ChangeKind `json:"kind"`
	// Type is the plugin's before any change, and Nth counts from 0 among those of
	// that type. Unlike a position, they outlast the adding of other plugins.
	Type string `json:"type"`
	Nth  int    `json:"nth"`
	// Lifted has the JSON of the keys that were copied to the wrapper.
	Lifted map[string]string `json:"lifted,omitempty"`
}

// Is reports whether both do the same to the same plugin.
func (c Change) Is(other Change) bool {
	return c.Kind == other.Kind && c.Type == other.Type && c.Nth == other.Nth
}

// Document is the text of a list of plugins, or of a single plugin. The zero
// Document has no plugin to change.
type Document struct {
	Text   []byte
	isList bool
}

// ParseDocument refuses what is not a JSON object, and says where.
func ParseDocument(text []byte, isList bool) (Document, error) {
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(text, &keys); err != nil {
		return Document{}, Locate(text, err)
	}
	return Document{text, isList}, nil
}

// Network is the network's name; empty if the document has none.
func (d Document) Network() string {
	if d.isList {
		return rootOf(d.Text).exactly("name").text()
	}
	return rootOf(d.Text).member("name").text()
}

// HasSubfolder reports whether a runtime looks for more plugins in a folder
// that has the network's name.
func (d Document) HasSubfolder() bool {
	return d.isList && d.Network() != "" && rootOf(d.Text).exactly("loadOnlyInlinedPlugins").compact() != "true"
}

// Types lists those of all plugins, wrappers and their delegates alike.
func (d Document) Types() (types []string) {
	for _, p := range d.plugins() {
		types = append(types, p.inner.member("type").text())
		if p.wrapper.exists() {
			types = append(types, Wrapper)
		}
	}
	return types
}

// plugin is one link of the chain.
type plugin struct {
	wrapper, inner value
	// original is the type without our changes, and nth is as in Change.
	original string
	nth      int
}

func (d Document) plugins() (plugins []plugin) {
	objects := []value{rootOf(d.Text)}
	if d.isList {
		objects = objects[0].exactly("plugins").children('[')
	}
	seen := map[string]int{}
	for _, object := range objects {
		p := plugin{inner: object}
		if delegate := object.member("delegate"); object.member("type").text() == Wrapper && delegate.member("type").text() != "" {
			p.wrapper, p.inner = object, delegate
		}
		if p.original = p.inner.member("type").text(); p.original == Shim {
			p.original = Stock
		}
		p.nth = seen[p.original]
		seen[p.original]++
		plugins = append(plugins, p)
	}
	return plugins
}

// liftedKeys are those that a runtime reads from a plugin's object itself, and so
// would not find in a delegate.
func (d Document) liftedKeys() []string {
	if d.isList {
		return []string{"capabilities"}
	}
	return []string{"cniVersion", "name", "capabilities"}
}

func (d Document) change(kind ChangeKind, p plugin) Change {
	c := Change{Kind: kind, Type: p.original, Nth: p.nth}
	for _, key := range d.liftedKeys() {
		if member := p.inner.member(key); kind == Wrap && member.exists() {
			if c.Lifted == nil {
				c.Lifted = map[string]string{}
			}
			c.Lifted[key] = member.compact()
		}
	}
	return c
}

// Wanted returns the changes that wrap the types and, with retype, replace any
// other stock portmap. A plugin that is wrapped already stays as it is.
func (d Document) Wanted(retype bool, wrap []string) (changes []Change) {
	for _, p := range d.plugins() {
		switch name := p.inner.member("type").text(); {
		case p.wrapper.exists():
		case slices.Contains(wrap, name):
			changes = append(changes, d.change(Wrap, p))
		case retype && name == Stock:
			changes = append(changes, d.change(Retype, p))
		}
	}
	return changes
}

// Present returns the changes that the document shows, whoever made them.
func (d Document) Present() (changes []Change) {
	for _, p := range d.plugins() {
		if p.inner.member("type").text() == Shim {
			changes = append(changes, d.change(Retype, p))
		}
		if p.wrapper.exists() {
			changes = append(changes, d.change(Wrap, p))
		}
	}
	return changes
}

func (d Document) pluginOf(c Change) plugin {
	plugins := d.plugins()
	return plugins[slices.IndexFunc(plugins, func(p plugin) bool { return p.original == c.Type && p.nth == c.Nth })]
}

// suffix ends our type's string, and is all that tells it from stock's.
const suffix = `-shim"`

// Apply makes changes that Wanted returned.
func (d Document) Apply(changes []Change) Document {
	for _, c := range changes {
		p := d.pluginOf(c)
		if c.Kind == Retype {
			end := p.inner.member("type").end
			d.Text = splice(d.Text, end-1, end, suffix)
			continue
		}
		members := []string{`"type": "` + Wrapper + `"`}
		for _, key := range d.liftedKeys() {
			if json, lifted := c.Lifted[key]; lifted {
				members = append(members, `"`+key+`": `+json)
			}
		}
		members = append(members, `"delegate": `+string(p.inner.raw))
		d.Text = splice(d.Text, p.inner.start, p.inner.end, "{"+strings.Join(members, ", ")+"}")
	}
	return d
}

// Undo takes back changes that are among those that Present returns. A lifted
// key that was edited on the wrapper since goes down to the plugin.
func (d Document) Undo(changes []Change) Document {
	for _, c := range changes {
		p := d.pluginOf(c)
		switch name := p.inner.member("type"); {
		case c.Kind == Wrap:
			object := p.inner.raw
			for _, key := range d.liftedKeys() {
				if now := p.wrapper.member(key).compact(); now != c.Lifted[key] {
					object = withMember(object, key, now)
				}
			}
			d.Text = splice(d.Text, p.wrapper.start, p.wrapper.end, string(object))
		case bytes.HasSuffix(name.raw, []byte(suffix)):
			d.Text = splice(d.Text, name.end-len(suffix), name.end, `"`)
		default:
			d.Text = splice(d.Text, name.start, name.end, `"`+Stock+`"`)
		}
	}
	return d
}
