package repair

import (
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/sandbox"
	"github.com/portmap-shim/portmap-shim/plugins/internal/site"
)

// condemned returns the holdings that --remove names. One wrong ID refuses them all.
func (p pass) condemned(survey *hostport.Survey) (map[*hostport.Holding]bool, error) {
	all := map[*hostport.Holding]bool{}
	for _, id := range p.Remove {
		refuse := func(problem, remedy string) error {
			return cause.New(cause.InvalidConfig, fmt.Sprintf("--remove %q: %s", id, problem)).WithRemedy(remedy)
		}
		named := p.named(survey, id)
		if len(named) == 0 {
			return nil, refuse("no rule or record is that container's", "take the ID from `portmap-shim list`")
		}
		for _, h := range named {
			switch {
			case !h.NamesContainer(id) && p.site.OwnerOf(h).Container != p.site.OwnerOf(named[0]).Container:
				return nil, refuse("several containers' IDs start so", "take the whole ID from `portmap-shim list --json`")
			case h.Verdict.Life == sandbox.Alive:
				return nil, refuse("that container is running: "+h.Verdict.Reason, "stop it through its runtime")
			}
			all[h] = true
		}
	}
	return all, nil
}

// named takes a whole ID, or else the start of one, if that is as long as list shows.
func (p pass) named(survey *hostport.Survey, id string) []*hostport.Holding {
	named := slices.DeleteFunc(slices.Clone(survey.Holdings), func(h *hostport.Holding) bool { return !h.NamesContainer(id) })
	if len(named) > 0 || len(id) < site.ShortID {
		return named
	}
	return slices.DeleteFunc(slices.Clone(survey.Holdings), func(h *hostport.Holding) bool {
		return !strings.HasPrefix(p.site.OwnerOf(h).Container, id)
	})
}
