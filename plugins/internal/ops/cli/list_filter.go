package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// listFilter selects rows. An empty list admits all.
type listFilter struct {
	ports  []explain.HostPort
	pods   []string
	states []string
}

func (f *listFilter) addTo(command *cobra.Command) {
	flags := command.Flags()
	ports := flags.StringSlice("port", nil, "only this host port, as `[HOSTIP:]PORT[/PROTOCOL]`")
	flags.StringSliceVar(&f.pods, "pod", nil, "only this pod, as `[NAMESPACE/]NAME` or its container's ID")
	flags.StringSliceVar(&f.states, "state", nil, "only mappings in this `state`")
	completeFlag(command, "state", inventory.StateNames)

	command.PreRunE = func(*cobra.Command, []string) error {
		for _, name := range []string{"port", "pod", "state"} {
			if values, _ := flags.GetStringSlice(name); flags.Changed(name) && len(values) == 0 {
				return fmt.Errorf("--%s needs a value", name)
			}
		}
		for _, text := range *ports {
			port, err := explain.ParseHostPort(text)
			if err != nil {
				return fmt.Errorf("--port %w", err)
			}
			f.ports = append(f.ports, port)
		}
		for i, text := range f.pods {
			f.pods[i] = strings.TrimSpace(text)
			if f.pods[i] == "" {
				return errors.New("--pod needs a name or an ID")
			}
		}
		for i, text := range f.states {
			f.states[i] = strings.ToLower(strings.TrimSpace(text))
			if !slices.Contains(inventory.StateNames, f.states[i]) {
				return fmt.Errorf("--state %q must be one of %s", text, strings.Join(inventory.StateNames, ", "))
			}
		}
		return nil
	}
}

func (f *listFilter) admits(row inventory.Row) bool {
	return (f.ports == nil || slices.ContainsFunc(f.ports, func(port explain.HostPort) bool { return port.In(row) })) &&
		(f.pods == nil || slices.ContainsFunc(f.pods, func(pod string) bool { return isPod(row.Owner, pod) })) &&
		(f.states == nil || slices.Contains(f.states, string(row.State)))
}

// isPod takes an ID that is at least as long as list shows it, so that a name such as "db" fits no ID.
func isPod(owner inventory.Owner, pod string) bool {
	_, name, _ := strings.Cut(owner.Pod, "/")
	short := owner.ShortContainer()
	return strings.EqualFold(pod, owner.Pod) || strings.EqualFold(pod, name) ||
		strings.Contains(pod, short) && strings.Contains(owner.Container, pod)
}
