package repair

import (
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
)

// resolve returns the whole IDs for --remove. One wrong ID refuses them all.
func (p pass) resolve(survey *hostport.Survey) (all []string, err error) {
	for _, id := range p.Remove {
		refuse := func(problem, remedy string) error {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("--remove %q: %s", id, problem)).WithRemedy(remedy)
		}
		whole, begun := p.named(survey, id)
		switch {
		case len(whole) > 0:
		case len(begun) == 0 || len(id) < inventory.ShortID:
			return nil, refuse("no rule or record is that container's", "take the ID from `portmap-shim list`")
		case len(begun) > 1:
			return nil, refuse("several containers' IDs start so", "take the whole ID from `portmap-shim list --json`")
		default:
			whole = begun
		}
		for _, h := range survey.Holdings {
			if h.Verdict.Life == hostport.Alive && slices.Contains(whole, h.Name()) {
				return nil, refuse("that container is running: "+h.Verdict.Reason, "stop it through its runtime")
			}
		}
		all = append(all, whole...)
	}
	return all, nil
}

// named returns the containers that have the ID, or a digest of it, and those whose ID starts with it.
func (p pass) named(survey *hostport.Survey, id string) (whole, begun []string) {
	note := func(container string, same bool) {
		if same {
			whole = append(whole, container)
		} else if strings.HasPrefix(container, id) && !slices.Contains(begun, container) {
			begun = append(begun, container)
		}
	}
	for _, h := range survey.Holdings {
		note(p.site.OwnerOf(h).Container, h.NamesContainer(id))
	}
	for _, wrapper := range p.site.Wrappers() {
		for _, mark := range wrapper.Pending() {
			note(mark.Container, mark.Container == id)
		}
	}
	return whole, begun
}
