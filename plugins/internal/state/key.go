package state

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Key says whose a file or a lock is.
type Key = hostport.ID

const (
	fileSuffix = ".json"
	longestKey = 240
)

// fileName spells out the key if it fits, so that the name alone is enough to
// finish a teardown whose file was damaged.
func fileName(k Key) string {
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
func keyIn(name string) Key {
	var parts [4]string
	for i, part := range strings.SplitN(strings.TrimSuffix(name, fileSuffix), ",", len(parts)) {
		parts[i], _ = url.QueryUnescape(part)
	}
	key := Key{Network: parts[0], Container: parts[1], Interface: parts[2], Delegate: parts[3]}
	if fileName(key) == name {
		return key
	}
	return Key{}
}
