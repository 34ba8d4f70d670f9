package trace

import (
	"fmt"
	"math"
	"strings"
)

// Hook is one of netfilter's hooks.
type Hook uint32

// The hooks, with the kernel's numbers: NF_INET_PRE_ROUTING to NF_INET_INGRESS.
const (
	Prerouting Hook = iota
	Input
	Forward
	Output
	Postrouting
	Ingress
)

func (h Hook) String() string {
	return [...]string{"prerouting", "input", "forward", "output", "postrouting", "ingress"}[h]
}

// Stage is a place within a hook.
type Stage string

// The stages. Before and After refer to the priority of one of iptables' tables.
const (
	First  Stage = "first"
	Before Stage = "before"
	After  Stage = "after"
	Last   Stage = "last"
)

// Checkpoint is one of the trace's own chains. iptables-legacy, NAT and routing
// report nothing over netlink, so what they did to a packet shows only in how it
// differs between two checkpoints, or in its not reaching the second.
type Checkpoint struct {
	Hook  Hook
	Stage Stage
	// Table is set for Before and After.
	Table string
}

func (c Checkpoint) priority() int32 {
	table := map[string]int32{"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}[c.Table]
	if c.Table == "nat" && (c.Hook == Input || c.Hook == Postrouting) {
		table = 100
	}
	switch c.Stage {
	case First:
		return math.MinInt32 + 1 // br_netfilter needs to be first
	case Before:
		return table - 1
	case After:
		return table + 1
	}
	return math.MaxInt32 - 1 // conntrack confirms last
}

// allCheckpoints returns them by the names of their chains.
func allCheckpoints() map[string]Checkpoint {
	all := map[string]Checkpoint{}
	for hook, tables := range [][]string{
		Prerouting:  {"raw", "mangle", "nat"},
		Input:       {"mangle", "filter", "security", "nat"},
		Forward:     {"mangle", "filter", "security"},
		Output:      {"raw", "mangle", "nat", "filter", "security"},
		Postrouting: {"mangle", "nat"},
	} {
		add := func(stage Stage, table string) {
			all[strings.TrimSuffix(fmt.Sprintf("%s_%s_%s", Hook(hook), stage, table), "_")] = Checkpoint{Hook(hook), stage, table}
		}
		add(First, "")
		add(Last, "")
		for _, table := range tables {
			add(Before, table)
			add(After, table)
		}
	}
	return all
}
