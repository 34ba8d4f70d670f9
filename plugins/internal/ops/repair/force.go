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
func (p *pass) findForced() error {
	for _, id := range p.Remove {
		refuse := func(problem, remedy string) error {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("--remove %q: %s", id, problem)).WithRemedy(remedy)
		}
		whole, prefixed := p.named(id)
		switch {
		case len(whole) > 0:
		case len(prefixed) == 0 || len(id) < hostport.ShortID:
			return refuse("no rule or record is that container's", "take the ID from `portmap-shim list`")
		case len(prefixed) > 1:
			return refuse("several containers' IDs start so", "take the whole ID from `portmap-shim list --json`")
		default:
			whole = prefixed
		}
		for _, a := range p.inv.Attachments {
			if a.Liveness.Life == pod.Alive && slices.Contains(whole, a.Owner.Container) {
				return refuse("that container is running: "+a.Liveness.Reason, "stop it through its runtime")
			}
		}
		p.forced = append(p.forced, whole...)
	}
	return nil
}

// named returns the containers that have the ID, or a digest of it, and those whose ID starts with it.
func (p *pass) named(id string) (whole, prefixed []string) {
	note := func(container string, same bool) {
		if same {
			whole = append(whole, container)
		} else if (strings.HasPrefix(container, id) || strings.HasPrefix(hostport.BareID(container), id)) && !slices.Contains(prefixed, container) {
			prefixed = append(prefixed, container)
		}
	}
	for _, a := range p.inv.Attachments {
		note(a.Owner.Container, a.Owner.Container == id || a.RuleOwner.IsContainerOf(hostport.ID{Network: a.Owner.Network, Container: id}))
	}
	for _, teardown := range p.inv.Wrapped {
		note(teardown.Container, teardown.Container == id)
	}
	return whole, prefixed
}

func (p *pass) isForced(a *reconcile.Attachment) bool {
	return p.forced != nil && a.Liveness.Life != pod.Alive && slices.Contains(p.forced, p.OwnerOf(a).Container)
}

// discardElsewhere gives up the teardowns of a network namespace that is gone.
func (p *pass) discardElsewhere(ctx context.Context) {
	for _, a := range p.inv.Attachments {
		if a.Pending != nil && a.Pending.Value.Node.IsElsewhere() && p.isForced(a.Attachment) {
			p.do(ctx, Action{Kind: Discard, Owner: a.Owner, What: "the teardown", Why: "--remove names it"}, func(context.Context) error {
				p.Ports.State.Teardowns().Discard(a.Pending)
				p.Ports.State.Records().Delete(a.ID)
				return nil
			})
		}
	}
}
