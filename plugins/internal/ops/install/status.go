package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

// Status says how far the plugins are installed in the layouts that Install works on.
type Status struct {
	// UpToDate is true if Install would change nothing. A file that it has to leave out does not count.
	UpToDate bool
	// Protected is true if a network maps its ports through our plugins, and none through stock portmap alone.
	Protected bool
	// Reason says why either is false.
	Reason string
	// NodeProtected is Protected for the node's other layouts that are in use too.
	NodeProtected bool
}

// Check only reads files: it takes no lock, and runs no program.
func Check(source *inventory.Source, options Options) Status {
	var todo, unprotected, nodeUnprotected string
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
		nodeUnprotected = whyUnprotected(slices.Concat(layouts, othersInUse(source.Layouts.All, layouts)))
		return nil
	})
	return Status{
		UpToDate: todo == "", Protected: err == nil && unprotected == "", Reason: cmp.Or(todo, unprotected),
		NodeProtected: err == nil && nodeUnprotected == "",
	}
}

// othersInUse leaves out conflists whose plugins are nowhere, since their runtime is gone.
func othersInUse(all, chosen []layout.Layout) []layout.Layout {
	return slices.DeleteFunc(slices.Clone(all), func(l layout.Layout) bool {
		isChosen := slices.ContainsFunc(chosen, func(c layout.Layout) bool { return c.ConfDir == l.ConfDir })
		return isChosen || !l.MapsPorts() || !l.HasPlugins()
	})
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
				case p.Inner().Type == netconf.Shim && !l.For(list).FindsShim(netconf.Shim):
					return list.Path + " names " + netconf.Shim + ", but its runtime does not find our plugin under that name"
				default:
					reason = ""
				}
			}
		}
	}
	return reason
}
