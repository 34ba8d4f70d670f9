package trace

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

// tablePriorities are those of iptables' tables at each hook.
var tablePriorities = map[Hook]map[string]int32{
	Prerouting:  {"raw": -300, "mangle": -150, "nat": -100},
	Input:       {"mangle": -150, "filter": 0, "security": 50, "nat": 100},
	Forward:     {"mangle": -150, "filter": 0, "security": 50},
	Output:      {"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50},
	Postrouting: {"mangle": -150, "nat": 100},
}
