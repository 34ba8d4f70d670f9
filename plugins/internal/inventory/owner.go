package inventory

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
)

// Owner is whose a holding is, for people to read.
type Owner struct {
	Container string `json:"container"`
	// Pod and Network are empty if they are not known.
	Pod     string `json:"pod,omitempty"`
	Network string `json:"network,omitempty"`

	Verdict hostport.Liveness `json:"-"`
}

// ShortID is as many characters of a container's ID as are shown, and as must be typed.
const ShortID = 12

// ShortContainer is the start of the container's ID.
func (o Owner) ShortContainer() string { return o.Container[:min(len(o.Container), ShortID)] }

func (o Owner) String() string {
	if o.Pod != "" {
		return "pod " + o.Pod + " (" + o.ShortContainer() + ")"
	}
	return "container " + o.ShortContainer()
}

// OwnerOf fills in what rules without a record do not say, from the conflists,
// the wrapper's pending teardowns and the runtime's cache. That cache can show a
// pod to be alive, but never to be dead.
func (s *Site) OwnerOf(h *hostport.Holding) Owner {
	owner := Owner{Container: h.Name(), Pod: h.Pod(), Network: h.ID.Network, Verdict: h.Verdict}
	if h.Record != nil || h.Pending != nil {
		return owner
	}
	if i := slices.IndexFunc(s.Lists, func(list netconf.List) bool { return h.Owner.Network.Names(list.Name) }); i >= 0 {
		owner.Network = s.Lists[i].Name
	}
	for _, wrapper := range s.Wrappers() {
		for _, mark := range wrapper.Pending() {
			if h.Owner.MayBe(mark.Key) {
				owner = OwnerOfMark(mark)
				owner.Verdict = hostport.Liveness{Life: hostport.Dead, Reason: "its teardown in " + mark.Delegate + " is pending"}
				return owner
			}
		}
	}
	for _, cached := range s.cache() {
		if h.Owner.MayBe(hostport.ID{Network: cached.Network, Container: cached.Container}) {
			owner.Container, owner.Pod, owner.Network = cached.Container, cached.Pod, cached.Network
			if cached.Runs {
				owner.Verdict = hostport.Liveness{Life: hostport.Alive, Reason: "the runtime has it, and " + cached.Netns + " exists"}
			}
			break
		}
	}
	return owner
}

// OwnerOfMark returns whose a wrapped plugin's pending teardown is.
func OwnerOfMark(mark *delegate.Mark) Owner {
	return Owner{Container: mark.Container, Pod: config.PodIn(mark.Value.Teardown.Args), Network: mark.Network}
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
