package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/layout"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// Status says how far the plugins are installed.
type Status struct {
	// UpToDate is true if Install would change nothing. A file that it has to leave out does not count.
	UpToDate bool
	// Protected is true if a network maps its ports through our plugins, and none through stock portmap alone.
	Protected bool
	// Reason says why either is false.
	Reason string
}

// Check only reads files: it takes no lock, and runs no program.
func Check(source *inventory.Source, options Options) Status {
	var todo, unprotected string
	target := Target{Source: source, DryRun: true, Report: func(action Action) {
		if action.Kind != Note && !action.leftOut {
			todo = cmp.Or(todo, fmt.Sprintf("install has yet to %s %s", action.Kind, action.Path))
		}
	}}
	layouts, err := source.Layouts.Choose()
	if err == nil {
		err = apply(context.Background(), target, layouts, options)
	} else {
		layouts = source.Layouts.All
	}
	if err != nil && !errors.Is(err, ErrIncomplete) {
		todo = logging.Message(err)
	}
	err = source.Files().Do(func() error {
		unprotected = whyUnprotected(layouts)
		return nil
	})
	return Status{UpToDate: todo == "", Protected: err == nil && unprotected == "", Reason: cmp.Or(todo, unprotected)}
}

func whyUnprotected(layouts []layout.Layout) string {
	reason := "no network maps host ports"
	for _, l := range layouts {
		for _, list := range l.Lists {
			for _, p := range list.Plugins {
				switch {
				case !p.Inner().MapsPorts():
				case l.For(list).RunsStock(p.Type):
					return list.Path + " has stock portmap"
				case l.For(list).MissingFrom(p.Type) != nil:
					return list.Path + " names " + p.Type + ", which its runtime cannot find"
				default:
					reason = ""
				}
			}
		}
	}
	return reason
}
