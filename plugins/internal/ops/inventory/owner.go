package inventory

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// Owner is whose an attachment is, for people to read.
type Owner struct {
	Container string `json:"container"`
	// Pod and Network are empty if they are not known.
	Pod     string `json:"pod,omitempty"`
	Network string `json:"network,omitempty"`
	PodUID  string `json:"-"`
}

// ShortContainer is the start of the container's ID.
func (o Owner) ShortContainer() string {
	return fmt.Sprintf("%.*s", hostport.ShortID, hostport.BareID(o.Container))
}

func (o Owner) String() string { return hostport.Describe(o.Pod, o.Container) }

func ownerNamed(id hostport.ID, pod string) Owner {
	return Owner{Container: id.Container, Pod: pod, Network: id.Network}
}

// OwnerOf names an attachment. The conflists may spell out a network of which the rules have only a digest.
func (s *Source) OwnerOf(a *reconcile.Attachment) Owner {
	owner := Owner{
		Container: cmp.Or(a.Pod.ID.Container, a.RuleOwner.Hash),
		Pod:       a.Pod.Name,
		PodUID:    a.Pod.UID,
		Network:   a.Pod.ID.Network,
	}
	for _, list := range s.Lists {
		if a.RuleOwner.Network.Names(list.Name) {
			owner.Network = list.Name
		}
	}
	return owner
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
