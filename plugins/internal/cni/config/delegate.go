package config

import (
	"encoding/json"
	"maps"
	"strings"
)

// Delegation is the request for a wrapped plugin.
type Delegation struct {
	Type    string          `json:"type"`
	Request json.RawMessage `json:"request"`
}

// Delegation returns "delegate", with the keys that the runtime gave to the wrapper.
func (r *Request) Delegation() (Delegation, error) {
	const key, wanted = "delegate", `the configuration of the plugin to wrap, with its "type"`
	members, _ := decode[map[string]json.RawMessage](r.Delegate, key, wanted)
	named, _ := decode[struct{ Type string }](r.Delegate, key, wanted)
	switch {
	case named.Type == "":
		return Delegation{}, r.Delegate.invalid(key, "must be "+wanted)
	case strings.Contains(named.Type, "/") || named.Type == "iptables-shim":
		return Delegation{}, r.Delegate.invalid(key, `its "type" must name another plugin in CNI_PATH`)
	}
	for name, outer := range map[string]value{
		"name": r.Name.value, "cniVersion": r.CNIVersion.value, "prevResult": r.PrevResult,
		"runtimeConfig": r.RuntimeConfig.value, "args": r.Args,
		"cni.dev/valid-attachments": value(r.ValidAttachments), "cni.dev/attachments": value(r.Attachments),
	} {
		if outer != nil {
			maps.DeleteFunc(members, func(inner string, _ json.RawMessage) bool { return strings.EqualFold(inner, name) })
			members[name] = json.RawMessage(outer)
		}
	}
	request, err := json.Marshal(members)
	return Delegation{named.Type, request}, err
}
