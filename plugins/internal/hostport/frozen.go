package hostport

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// frozen is a store that is read once, whole. A survey asks about every pod, and
// one read of a busy legacy table costs tens of milliseconds.
type frozen struct {
	Backend
	rules  map[xtables.Family]Ruleset
	guards Guards
}

// freeze returns a manager that can only look.
func (m *Manager) freeze() *Manager {
	still := *m
	still.Backends = nil
	for _, backend := range m.Backends {
		still.Backends = append(still.Backends, &frozen{Backend: backend, rules: map[xtables.Family]Ruleset{}})
	}
	return &still
}

func (f *frozen) Read(ctx context.Context, family xtables.Family, _ Query) (Ruleset, error) {
	if f.rules[family] == nil {
		rules, err := f.Backend.Read(ctx, family, Query{All: true})
		if err != nil {
			return nil, err
		}
		f.rules[family] = rules
	}
	return f.rules[family], nil
}

func (f *frozen) Guards(ctx context.Context) (Guards, error) {
	if f.guards == nil {
		guards, err := f.Backend.Guards(ctx)
		if err != nil {
			return nil, err
		}
		f.guards = guards
	}
	return f.guards, nil
}
