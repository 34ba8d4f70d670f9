package hostport

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Shadow is forwards of one holding whose traffic another's rules take.
type Shadow struct {
	Holding, By *Holding
	Store       Store
	Family      xtables.Family
	Forwards    []Forward
	// Certain is false between stores, whose order the kernel does not tell.
	Certain bool
}

// Hides reports whether the shadow is worth telling of. Between stores each of
// two pods may take the other's traffic, which matters to the one that runs.
func (s Shadow) Hides() bool {
	return s.Certain || s.Holding.Verdict.Life == Alive || s.By.Verdict.Life != Alive
}

// Shadows compares every two entries that have a port in common.
func (s *Survey) Shadows() (shadows []Shadow) {
	holders := map[Port][]int{}
	for i, entry := range s.ranked {
		for _, f := range entry.Forwards {
			if list := holders[f.Port]; len(list) == 0 || list[len(list)-1] != i {
				holders[f.Port] = append(list, i)
			}
		}
	}
	for i, entry := range s.ranked {
		var rivals []int
		for _, f := range entry.Forwards {
			for _, j := range holders[f.Port] {
				other := s.ranked[j]
				if other.Family == entry.Family && other.holding != entry.holding && (j < i || other.Store != entry.Store) && !slices.Contains(rivals, j) {
					rivals = append(rivals, j)
				}
			}
		}
		for _, j := range rivals {
			other := s.ranked[j]
			if lost := indexOf(other.Forwards).contested(entry.Forwards); len(lost) > 0 {
				shadows = append(shadows, Shadow{entry.holding, other.holding, entry.Store, entry.Family, lost, other.Store == entry.Store})
			}
		}
	}
	return shadows
}
