package hostport

import (
	"fmt"
	"strings"

	"github.com/sirupsen/logrus"
)

// ID names an attachment: one interface of a container on one network.
type ID struct {
	Network   string `json:"network"`
	Container string `json:"container"`
	// Interface is empty in a teardown that is for all of them.
	Interface string `json:"interface"`
	// Delegate is the type of the wrapped plugin; empty for host ports.
	Delegate string `json:"delegate,omitempty"`
}

// Overlaps reports whether both IDs can mean the same attachment.
func (id ID) Overlaps(other ID) bool {
	if id.Interface == "" || other.Interface == "" {
		id.Interface = other.Interface
	}
	return id == other
}

// Fields are for a log line about the attachment.
func (id ID) Fields() logrus.Fields {
	fields := logrus.Fields{"network": id.Network, "container": id.Container, "interface": id.Interface}
	if id.Delegate != "" {
		fields["delegate"] = id.Delegate
	}
	return fields
}

// ShortID is as many characters of a container's ID as are shown, and as must be typed.
const ShortID = 12

// BareID drops the "namespace-" that nerdctl puts before a container's 64 digits.
func BareID(container string) string {
	if digits := container[strings.LastIndex(container, "-")+1:]; len(digits) == 64 {
		return digits
	}
	return container
}

// Describe names a container for people, with its pod's "namespace/name" if there is one.
func Describe(pod, container string) string {
	if pod != "" {
		return fmt.Sprintf("pod %s (%.*s)", pod, ShortID, BareID(container))
	}
	return fmt.Sprintf("container %.*s", ShortID, BareID(container))
}
