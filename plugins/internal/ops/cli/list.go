package cli

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

func (a *app) list() *cobra.Command {
	var filter listFilter
	command := a.asRoot(&cobra.Command{
		Use:   "list",
		Short: "List every host port mapping, stock portmap's too",
		Long: `List the mappings in all three rule stores. Nothing is changed. A filter may have
several values, separated by commas, and a mapping must fit every filter.

States:
  live      traffic reaches a running pod
  shadowed  another pod's rules take the traffic
  dead      the pod is gone, and its rules are not
  missing   the pod runs, and its rules are gone
  unknown   nothing shows whether the pod runs`,
		Example: `  portmap-shim list
  portmap-shim list --port 8080
  portmap-shim list --pod shop/front
  portmap-shim list --state dead,missing,shadowed --json`,
	}, func(ctx context.Context) error {
		s := a.OpenReadOnly(os.Stderr)
		defer s.Close()
		ctx, cancel := context.WithTimeout(ctx, s.Node.Settings.Timeout)
		defer cancel()
		inv := s.Snapshot(ctx)
		if inv.Err != nil {
			return inv.Err
		}
		all := inv.Rows()
		switch rows := slices.DeleteFunc(all, func(row inventory.Row) bool { return !filter.admits(row) }); {
		case a.json:
			return printJSON(rows)
		case len(all) == 0:
			fmt.Println("No host port is mapped.")
		case len(rows) == 0:
			fmt.Println("No mapping fits the filter.")
		default:
			a.printMappings(rows)
		}
		return nil
	})
	filter.addTo(command)
	return command
}

func (a *app) printMappings(mappings []inventory.Row) {
	tints := map[inventory.State]colour{
		inventory.Live: green, inventory.Shadowed: yellow, inventory.Dead: red, inventory.Missing: red,
	}
	rows := []row{{cells: []string{"HOST", "TARGET", "POD", "CONTAINER", "NETWORK", "STORE", "STATE"}}}
	for _, m := range mappings {
		rows = append(rows, row{[]string{
			net.JoinHostPort(m.HostIP.String(), hostport.Span(m.HostPort, m.Count)) + "/" + m.Protocol.String(),
			net.JoinHostPort(m.PodIP.String(), hostport.Span(m.ContainerPort, m.Count)),
			m.Pod, m.ShortContainer(), m.Network, string(m.Store), string(m.State),
		}, tints[m.State]})
	}
	a.table(rows)
}
