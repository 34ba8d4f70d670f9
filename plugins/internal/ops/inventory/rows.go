package inventory

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// State is what becomes of traffic to a row's ports.
type State string

// The states.
const (
	// Live ports reach a running pod.
	Live State = "live"
	// Shadowed ports are taken by another pod's rules.
	Shadowed State = "shadowed"
	// Dead ports have rules whose pod is gone.
	Dead State = "dead"
	// Missing ports have a running pod and no rules.
	Missing State = "missing"
	// Unknown ports have rules whose pod cannot be judged.
	Unknown State = "unknown"
)

// Row is Count mappings on consecutive ports.
type Row struct {
	// HostIP is 0.0.0.0 or :: for every local address.
	HostIP        netip.Addr        `json:"hostIP"`
	HostPort      uint16            `json:"hostPort"`
	Protocol      hostport.Protocol `json:"protocol"`
	PodIP         netip.Addr        `json:"podIP"`
	ContainerPort uint16            `json:"containerPort"`
	Count         int               `json:"count"`
	Owner
	Store  hostport.Store `json:"store"`
	State  State          `json:"state"`
	Reason string         `json:"reason"`
	// Standby is true if the container gets these ports on another of its networks.
	Standby bool `json:"-"`
}

// Rows returns every mapping, in order of host port.
func (inv *Inventory) Rows() []Row {
	rows := []Row{}
	shadows := map[*AttachmentState][]Shadow{}
	for _, shadow := range slices.Concat(inv.Shadows, inv.Standbys) {
		shadows[shadow.Attachment] = append(shadows[shadow.Attachment], shadow)
	}
	for _, a := range inv.Attachments {
		add := func(store hostport.Store, state State, reason string, standby bool, forwards []hostport.Forward) {
			for _, run := range hostport.Runs(forwards) {
				rows = append(rows, Row{
					cmp.Or(run.HostIP, unspecified(run.Target.Addr())), run.Number, run.Protocol,
					run.Target.Addr(), run.Target.Port(), run.Count, a.Owner, store, state, reason, standby,
				})
			}
		}
		state := map[hostport.Life]State{hostport.Alive: Live, hostport.Dead: Dead, hostport.Unknown: Unknown}[a.Liveness.Life]
		reason := a.Liveness.Reason
		// All its ports may have their rules, and a rule that all pods share be gone.
		if a.Damage.Plans != nil && a.Damage.Missing == nil {
			state, reason = Missing, a.Damage.Fault
		}
		for _, entry := range a.Entries {
			rest := entry.Forwards
			for _, shadow := range shadows[a] {
				if state != Dead && shadow.Store == entry.Store && shadow.Family == entry.Family {
					var lost []hostport.Forward
					lost, rest = part(rest, shadow.Forwards)
					if shadow.By.Owner.Container == a.Owner.Container {
						add(entry.Store, state, reason, true, lost)
					} else {
						add(entry.Store, Shadowed, shadow.By.Owner.String()+" has the port too", false, lost)
					}
				}
			}
			add(entry.Store, state, reason, false, rest)
		}
		if a.Damage.Missing != nil {
			add(a.Record.Store, Missing, "its pod runs, and its rules are gone", false, a.Damage.Missing)
		}
	}
	slices.SortStableFunc(rows, func(a, b Row) int {
		return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP))
	})
	return rows
}

func unspecified(like netip.Addr) netip.Addr {
	if xtables.FamilyOf(like) == xtables.IPv6 {
		return netip.IPv6Unspecified()
	}
	return netip.IPv4Unspecified()
}

// part splits forwards into those that are among some others, and the rest.
func part(forwards, some []hostport.Forward) (among, rest []hostport.Forward) {
	set := map[hostport.Forward]bool{}
	for _, f := range some {
		set[f] = true
	}
	for _, f := range forwards {
		if set[f] {
			among = append(among, f)
		} else {
			rest = append(rest, f)
		}
	}
	return among, rest
}
