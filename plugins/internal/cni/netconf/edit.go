package netconf

import (
	"bytes"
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
	// that type. Unlike a position, they stay valid when other plugins are added.
	Type string `json:"type"`
	Nth  int    `json:"nth"`
	// Copied has the JSON of the keys that were copied to the wrapper.
	Copied map[string]string `json:"lifted,omitempty"`
	// Delegate is the name of the plugin's network if Multus has that inline.
	Delegate string `json:"-"`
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
	if err := checkSyntax(text); err != nil {
		return Document{}, err
	}
	return Document{text, isList}, nil
}

// Network is the network's name; empty if the document has none.
func (d Document) Network() string {
	if d.isList {
		return rootSpan(d.Text).listMember("name").text()
	}
	return rootSpan(d.Text).pluginMember("name").text()
}

// HasSubfolder reports whether a runtime looks for more plugins in a folder
// that has the network's name.
func (d Document) HasSubfolder() bool {
	return d.isList && d.Network() != "" && rootSpan(d.Text).listMember("loadOnlyInlinedPlugins").compact() != "true"
}

// Types lists those of all plugins, wrappers and their delegates alike.
func (d Document) Types() (types []string) {
	for _, p := range d.plugins() {
		types = append(types, p.inner.pluginMember("type").text())
		if p.wrapper.exists() {
			types = append(types, Wrapper)
		}
	}
	return types
}

// pluginSpan is where one entry of the list is in the text.
type pluginSpan struct {
	wrapper, inner span
	// original is the type without our changes, and nth is as in Change.
	original string
	nth      int
	// inList is false for a plugin that is a network by itself, and delegate is as in Change.
	inList   bool
	delegate string
}

// plugins returns the document's own, and then those of Multus's delegates.
func (d Document) plugins() []pluginSpan {
	plugins := pluginsOf(rootSpan(d.Text), d.isList, "")
	seen := map[string]int{}
	for i := 0; i < len(plugins); i++ {
		p := &plugins[i]
		p.nth = seen[p.original]
		seen[p.original]++
		for _, network := range delegatesOf(p.inner) {
			plugins = append(plugins, pluginsOf(network, !network.pluginMember("type").exists(), network.pluginMember("name").text())...)
		}
	}
	return plugins
}

func pluginsOf(network span, isList bool, delegate string) (plugins []pluginSpan) {
	objects := []span{network}
	if isList {
		objects = network.listMember("plugins").children('[')
	}
	for _, object := range objects {
		p := pluginSpan{inner: object, inList: isList, delegate: delegate}
		if wrapped := object.pluginMember("delegate"); object.pluginMember("type").text() == Wrapper && wrapped.pluginMember("type").text() != "" {
			p.wrapper, p.inner = object, wrapped
		}
		if p.original = p.inner.pluginMember("type").text(); p.original == Shim {
			p.original = Stock
		}
		plugins = append(plugins, p)
	}
	return plugins
}

// delegatesOf returns the networks that a Multus plugin has inline. Other plugins have none.
func delegatesOf(plugin span) []span {
	if !strings.HasPrefix(plugin.pluginMember("type").text(), multus) {
		return nil
	}
	return plugin.pluginMember("delegates").children('[')
}

// copiedKeys are those that a runtime reads from a plugin's object itself, and so
// would not find in a wrapper's delegate.
func (p pluginSpan) copiedKeys() []string {
	if p.inList {
		return []string{"capabilities"}
	}
	return []string{"cniVersion", "name", "capabilities"}
}

func (p pluginSpan) change(kind ChangeKind) Change {
	c := Change{Kind: kind, Type: p.original, Nth: p.nth, Delegate: p.delegate}
	for _, key := range p.copiedKeys() {
		if member := p.inner.pluginMember(key); kind == Wrap && member.exists() {
			if c.Copied == nil {
				c.Copied = map[string]string{}
			}
			c.Copied[key] = member.compact()
		}
	}
	return c
}

// MissingChanges returns the changes that wrap the types and, with retype, replace any
// other stock portmap. A plugin that is wrapped already stays as it is.
func (d Document) MissingChanges(retype bool, wrap []string) (changes []Change) {
	for _, p := range d.plugins() {
		switch name := p.inner.pluginMember("type").text(); {
		case p.wrapper.exists():
		case slices.Contains(wrap, name):
			changes = append(changes, p.change(Wrap))
		case retype && name == Stock:
			changes = append(changes, p.change(Retype))
		}
	}
	return changes
}

// PresentChanges returns the changes that the document has, whoever made them.
func (d Document) PresentChanges() (changes []Change) {
	for _, p := range d.plugins() {
		if p.inner.pluginMember("type").text() == Shim {
			changes = append(changes, p.change(Retype))
		}
		if p.wrapper.exists() {
			changes = append(changes, p.change(Wrap))
		}
	}
	return changes
}

func (d Document) pluginOf(c Change) pluginSpan {
	plugins := d.plugins()
	return plugins[slices.IndexFunc(plugins, func(p pluginSpan) bool { return p.original == c.Type && p.nth == c.Nth })]
}

// suffix turns the JSON string of stock's type into ours.
const suffix = `-shim"`

// Apply makes changes that MissingChanges returned.
func (d Document) Apply(changes []Change) Document {
	for _, c := range changes {
		p := d.pluginOf(c)
		if c.Kind == Retype {
			end := p.inner.pluginMember("type").end
			d.Text = splice(d.Text, end-1, end, suffix)
			continue
		}
		members := []string{`"type": "` + Wrapper + `"`}
		for _, key := range p.copiedKeys() {
			if json, copied := c.Copied[key]; copied {
				members = append(members, `"`+key+`": `+json)
			}
		}
		members = append(members, `"delegate": `+string(p.inner.raw))
		d.Text = splice(d.Text, p.inner.start, p.inner.end, "{"+strings.Join(members, ", ")+"}")
	}
	return d
}

// Undo reverts changes that PresentChanges returned. A copied
// key that was edited on the wrapper since moves to the plugin.
func (d Document) Undo(changes []Change) Document {
	for _, c := range changes {
		p := d.pluginOf(c)
		switch name := p.inner.pluginMember("type"); {
		case c.Kind == Wrap:
			object := p.inner.raw
			for _, key := range p.copiedKeys() {
				if now := p.wrapper.pluginMember(key).compact(); now != c.Copied[key] {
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
