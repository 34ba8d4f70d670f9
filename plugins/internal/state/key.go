package state

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"strings"

	"github.com/sirupsen/logrus"
)

// Key says whose a file or a lock is.
type Key struct {
	Network   string `json:"network"`
	Container string `json:"container"`
	// Interface is empty in a teardown that is for all of them.
	Interface string `json:"interface"`
	// Delegate is the type of the wrapped plugin; empty for host ports.
	Delegate string `json:"delegate,omitempty"`
}

// Overlaps reports whether both keys can mean the same attachment.
func (k Key) Overlaps(other Key) bool {
	if k.Interface == "" || other.Interface == "" {
		k.Interface = other.Interface
	}
	return k == other
}

// Fields are for a log line about the key's attachment.
func (k Key) Fields() logrus.Fields {
	fields := logrus.Fields{"network": k.Network, "container": k.Container, "interface": k.Interface}
	if k.Delegate != "" {
		fields["delegate"] = k.Delegate
	}
	return fields
}

const (
	fileSuffix = ".json"
	longestKey = 240
)

// fileName spells out the key if it fits, so that the name alone is enough to
// finish a teardown whose file was damaged.
func (k Key) fileName() string {
	parts := []string{k.Network, k.Container, k.Interface}
	if k.Delegate != "" {
		parts = append(parts, k.Delegate)
	}
	for i, part := range parts {
		parts[i] = url.QueryEscape(part)
	}
	name := strings.Join(parts, ",")
	if len(name) > longestKey {
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	}
	return name + fileSuffix
}

// keyIn returns the zero Key if the name does not spell one out.
func keyIn(fileName string) Key {
	var parts [4]string
	for i, part := range strings.SplitN(strings.TrimSuffix(fileName, fileSuffix), ",", len(parts)) {
		parts[i], _ = url.QueryUnescape(part)
	}
	if key := (Key{parts[0], parts[1], parts[2], parts[3]}); key.fileName() == fileName {
		return key
	}
	return Key{}
}
