package iptables

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// RunCommands applies commands to one table in one transaction. Each is the arguments that iptables would take.
func (b Backend) RunCommands(ctx context.Context, family xtables.Family, table string, commands [][]string) error {
	t := &transaction{Backend: b, family: family, table: table}
	for _, words := range commands {
		t.command(words...)
	}
	if t.err != nil || len(commands) == 0 {
		return t.err
	}
	_, err := t.run(ctx, t.text)
	return err
}
