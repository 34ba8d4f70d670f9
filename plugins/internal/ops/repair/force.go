package repair

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// findForced notes the whole IDs for --remove. One wrong ID refuses them all.
func (r *Repair) findForced() error {
	for _, id := range r.Remove {
		refuse := func(problem, remedy string) error {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("--remove %q: %s", id, problem)).WithRemedy(remedy)
		}
		whole, prefixed := r.named(id)
		switch {
		case len(whole) > 0:
		case len(prefixed) == 0 || len(id) < hostport.ShortID:
			return refuse("no rule or record is that container's", "take the ID from `portmap-shim list`")
		case len(prefixed) > 1:
			return refuse("several containers' IDs start so", "take the whole ID from `portmap-shim list --json`")
		default:
			whole = prefixed
		}
		for _, a := range r.Attachments {
			if a.Liveness.Life == pod.Alive && slices.Contains(whole, a.Owner.Container) {
				return refuse("that container is running: "+a.Liveness.Reason, "stop it through its runtime")
			}
		}
		r.forced = append(r.forced, whole...)
	}
	return nil
}

// named returns the containers that have the ID, or a digest of it, and those whose ID starts with it.
func (r *Repair) named(id string) (whole, prefixed []string) {
	note := func(container string, isDigest bool) {
		startsSo := strings.HasPrefix(container, id) || strings.HasPrefix(hostport.BareID(container), id)
		if isDigest || container == id {
			whole = append(whole, container)
		} else if startsSo && !slices.Contains(prefixed, container) {
			prefixed = append(prefixed, container)
		}
	}
	for _, a := range r.Attachments {
		note(a.Owner.Container, a.RuleOwner.IsContainerOf(hostport.ID{Network: a.Owner.Network, Container: id}))
	}
	for _, teardown := range r.Wrapped {
		note(teardown.Container, false)
	}
	return whole, prefixed
}

func (r *Repair) isForced(a *reconcile.Attachment) bool {
	return r.forced != nil && a.Liveness.Life != pod.Alive && slices.Contains(r.forced, r.OwnerOf(a).Container)
}

// discardElsewhere gives up the teardowns of a network namespace that is gone.
func (r *Repair) discardElsewhere(ctx context.Context) {
	for _, a := range r.Attachments {
		if a.Pending != nil && a.Pending.Value.Node.IsElsewhere() && r.isForced(a.Attachment) {
			action := Action{Kind: Discard, Owner: a.Owner, What: "the teardown", Why: "--remove names it"}
			r.do(ctx, action, func(context.Context) error {
				r.Ports.State.Teardowns().Discard(a.Pending)
				r.Ports.State.Records().Delete(a.ID)
				return nil
			})
		}
	}
}
