// Package config turns a CNI request into validated values. It runs nothing.
// Each part is decoded on its own, so that a DEL can use the good
// parts of a request that has bad ones.
package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"sync"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// SizeLimit is the most that a request may have.
const SizeLimit = 32 << 20

// ErrMalformed is in the error of a request that is not a JSON object.
var ErrMalformed = errors.New("the request is not a JSON object")

// Request is a plugin's configuration as a runtime sends it, or as a conflist has it.
type Request struct {
	document
	// Text is the request as it came.
	Text []byte

	decoding    sync.Once
	mappings    hostport.Mappings
	mappingsErr error
}

// document has every key that is read. They match in any letter case.
type document struct {
	CNIVersion    scalar `json:"cniVersion"`
	Name          scalar `json:"name"`
	PrevResult    value  `json:"prevResult"`
	RuntimeConfig object `json:"runtimeConfig"`
	// In these two lists, null is not the same as an absent key.
	ValidAttachments json.RawMessage `json:"cni.dev/valid-attachments"`
	// Attachments is the name that some releases of libcni give to the same list.
	Attachments json.RawMessage `json:"cni.dev/attachments"`
	Args        value           `json:"args"`
	Delegate    value           `json:"delegate"`

	SNAT         value  `json:"snat"`
	MasqAll      scalar `json:"masqAll"`
	MarkMasqBit  value  `json:"markMasqBit"`
	MarkChain    value  `json:"externalSetMarkChain"`
	ConditionsV4 value  `json:"conditionsV4"`
	ConditionsV6 value  `json:"conditionsV6"`
	Backend      value  `json:"backend"`

	IptablesMode    value `json:"iptablesMode"`
	HostRoot        value `json:"hostRoot"`
	Timeout         value `json:"timeout"`
	TeardownTimeout value `json:"teardownTimeout"`
	DataDir         value `json:"dataDir"`
	LogFile         value `json:"logFile"`
	LogLevel        value `json:"logLevel"`
}

// Keys lists the keys that either plugin reads.
func Keys() (keys []string) {
	for field := range reflect.TypeFor[document]().Fields() {
		keys = append(keys, field.Tag.Get("json"))
	}
	return keys
}

// Read reads a request of at most SizeLimit. Even with an error it returns a
// request. That of an oversize one has its first keys, which DEL can use.
func Read(from io.Reader) (*Request, error) {
	text, err := io.ReadAll(io.LimitReader(from, SizeLimit+1))
	switch {
	case err != nil:
		return &Request{}, fmt.Errorf("reading the request: %w", err)
	case len(text) > SizeLimit:
		return firstKeys(text), cause.New(cause.InvalidConfig, fmt.Sprintf("the request is over %d MiB", SizeLimit>>20))
	}
	return Parse(text)
}

// Parse is Read for a text.
func Parse(text []byte) (*Request, error) {
	r := &Request{Text: text}
	err := json.Unmarshal(text, &r.document)
	if _, isJSON := errors.AsType[*json.UnmarshalTypeError](err); isJSON {
		return r, cause.Wrap(cause.InvalidConfig, ErrMalformed)
	} else if err != nil {
		return r, cause.Wrap(cause.InvalidConfig, fmt.Errorf("%w: %w", ErrMalformed, err))
	}
	return r, nil
}

// firstKeys closes the object after the last member that the text holds whole.
func firstKeys(text []byte) *Request {
	decoder, end := json.NewDecoder(bytes.NewReader(text)), int64(0)
	for _, err := decoder.Token(); err == nil; err = decoder.Decode(new(value)) {
		end = decoder.InputOffset()
		_, _ = decoder.Token() // the key; Decode reports a bad one
	}
	r, _ := Parse(append(text[:end:end], '}'))
	return r
}

// PodIn returns the "namespace/name" that a value of CNI_ARGS has.
func PodIn(args string) string {
	name := argument(args, "K8S_POD_NAME")
	if name == "" {
		return ""
	}
	return strings.TrimPrefix(argument(args, "K8S_POD_NAMESPACE")+"/"+name, "/")
}

// PodUIDIn returns the pod's UID that a value of CNI_ARGS has.
func PodUIDIn(args string) string { return argument(args, "K8S_POD_UID") }

func argument(args, name string) (value string) {
	for pair := range strings.SplitSeq(args, ";") {
		if rest, found := strings.CutPrefix(pair, name+"="); found {
			value = rest
		}
	}
	return value
}

// Network returns the network's name.
func (r *Request) Network() (string, error) { return r.Name.text("name") }

// Version returns the CNI version.
func (r *Request) Version() (string, error) {
	version, err := r.CNIVersion.text("cniVersion")
	return cmp.Or(version, "0.1.0"), err
}

// Valid returns the attachments that GC must keep; nil if there is no list.
// libcni sends null for an empty one.
func (r *Request) Valid() ([]state.Key, error) {
	const key = "cni.dev/valid-attachments"
	if r.ValidAttachments == nil && r.Attachments == nil {
		return nil, nil
	}
	var list scalar
	for _, text := range []json.RawMessage{r.Attachments, r.ValidAttachments} {
		if text != nil {
			_ = list.UnmarshalJSON(text) // it cannot fail
		}
	}
	network, _ := r.Network()
	valid := []state.Key{}
	err := eachObject(list.value, key, func(_ int, a types.GCAttachment) error {
		// Passing over one that cannot be read would take a live pod's ports away.
		if a.ContainerID == "" {
			return list.invalid(key, "must be a list of objects with a containerID and an ifname")
		}
		valid = append(valid, state.Key{Network: network, Container: a.ContainerID, Interface: a.IfName})
		return nil
	})
	if err != nil {
		return nil, err
	}
	return valid, nil
}
