package inventory

import (
	"fmt"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Owner is whose an attachment is, for people to read.
type Owner struct {
	Container string `json:"container"`
	// Pod and Network are empty if they are not known.
	Pod     string `json:"pod,omitempty"`
	Network string `json:"network,omitempty"`
}

// ShortID is as many characters of a container's ID as are shown, and as must be typed.
const ShortID = 12

// ShortContainer is the start of the container's ID.
func (o Owner) ShortContainer() string {
	id := BareID(o.Container)
	return id[:min(len(id), ShortID)]
}

// BareID drops the "namespace-" that nerdctl puts before a container's 64 digits.
func BareID(container string) string {
	if digits := container[strings.LastIndex(container, "-")+1:]; len(digits) == 64 {
		return digits
	}
	return container
}

func (o Owner) String() string {
	if o.Pod != "" {
		return "pod " + o.Pod + " (" + o.ShortContainer() + ")"
	}
	return "container " + o.ShortContainer()
}

func ownerNamed(id hostport.ID, pod string) Owner {
	return Owner{Container: id.Container, Pod: pod, Network: id.Network}
}

// PendingFor gives the age of a pending teardown.
func PendingFor(since time.Time) string {
	if since.IsZero() {
		return "pending since a time that its damaged file no longer tells"
	}
	return "pending for " + max(0, time.Since(since)).Round(time.Second).String()
}

// Some joins the first items of a list, so that a message keeps to one screen.
func Some(items []string) string {
	const most = 5
	if len(items) > most {
		items = append(items[:most:most], fmt.Sprintf("and %d more", len(items)-most))
	}
	return strings.Join(items, "; ")
}
