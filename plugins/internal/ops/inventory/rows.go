package inventory

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// State is what becomes of traffic to a row's ports.
type State string

// The states.
const (
	// Live ports reach a running pod.
	Live State = "live"
	// Shadowed ports are taken by another pod's rules.
	Shadowed State = "shadowed"
	// Dead ports are those of a pod that is gone.
	Dead State = "dead"
	// Missing ports have a running pod and no rules.
	Missing State = "missing"
	// Unknown ports are those of a pod that cannot be judged.
	Unknown State = "unknown"
)

// StateNames are the values of a flag or a label that names a state.
var StateNames = []string{string(Live), string(Shadowed), string(Dead), string(Missing), string(Unknown)}

// Row is Count mappings on consecutive ports.
type Row struct {
	// HostIP is 0.0.0.0 or :: for every local address.
	HostIP        netip.Addr        `json:"hostIP"`
	HostPort      uint16            `json:"hostPort"`
	Protocol      hostport.Protocol `json:"protocol,omitzero"`
	PodIP         netip.Addr        `json:"podIP"`
	ContainerPort uint16            `json:"containerPort"`
	Count         int               `json:"count"`
	Owner
	Store  hostport.Store `json:"store"`
	State  State          `json:"state"`
	Reason string         `json:"reason"`
	// Standby is true if the container gets these ports on another of its networks.
	Standby bool `json:"-"`
	// Of is the attachment. Rules are nil if no rule carries the mappings out, and Shadow unless another's come first.
	Of          *AttachmentState     `json:"-"`
	Rules       *reconcile.Installed `json:"-"`
	Shadow      *reconcile.Shadow    `json:"-"`
	Masquerades hostport.Sources     `json:"-"`
}

// Rows returns every mapping that a rule or a file speaks of, in order of host port.
func (inv *Inventory) Rows() []Row {
	rows := []Row{}
	shadows := map[*reconcile.Installed][]reconcile.Shadow{}
	for _, shadow := range inv.Shadows {
		shadows[shadow.Rules] = append(shadows[shadow.Rules], shadow)
	}
	for _, a := range inv.Attachments {
		missing := a.Missing()
		row := Row{Of: a, Owner: a.Owner, Reason: a.Liveness.Reason}
		row.State = map[pod.Life]State{pod.Alive: Live, pod.Dead: Dead, pod.Unknown: Unknown}[a.Liveness.Life]
		// All its ports may have their rules, and a rule that all pods share be gone.
		if a.Fault != "" && missing == nil {
			row.State, row.Reason = Missing, a.Fault
		}
		for i := range a.Installed {
			rows = inv.appendInstalled(rows, row, &a.Installed[i], shadows[&a.Installed[i]])
		}
		if a.Record != nil {
			row.Store = a.Record.Store
		}
		if a.Fate == reconcile.Ensure {
			row.State, row.Reason = Missing, "its pod runs, and its rules are gone"
		}
		rows = row.appendTo(rows, missing)
	}
	slices.SortStableFunc(rows, func(a, b Row) int {
		return cmp.Or(cmp.Compare(a.HostPort, b.HostPort), cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP))
	})
	return rows
}

func (inv *Inventory) appendInstalled(rows []Row, row Row, rules *reconcile.Installed, shadows []reconcile.Shadow) []Row {
	row.Rules, row.Store = rules, rules.Store
	isShown := map[hostport.DNATRule]bool{}
	remaining := func(dnats []hostport.DNATRule) []hostport.DNATRule {
		return slices.DeleteFunc(slices.Clone(dnats), func(f hostport.DNATRule) bool { return isShown[f] })
	}
	for i := 0; i < len(shadows) && row.State != Dead; i++ {
		behind := row
		behind.Shadow, behind.Standby = &shadows[i], shadows[i].IsStandby()
		if !behind.Standby {
			behind.State, behind.Reason = Shadowed, inv.OwnerOf(shadows[i].By.Attachment).String()+" has the port too"
		}
		rows = behind.appendTo(rows, remaining(shadows[i].DNATRules))
		for _, f := range shadows[i].DNATRules {
			isShown[f] = true
		}
	}
	return row.appendTo(rows, remaining(rules.DNATRules))
}

func (row Row) appendTo(rows []Row, dnats []hostport.DNATRule) []Row {
	for _, run := range hostport.Runs(dnats) {
		row.PodIP, row.ContainerPort = run.Target.Addr(), run.Target.Port()
		row.HostIP = cmp.Or(run.HostIP, unspecified(row.PodIP))
		row.HostPort, row.Protocol, row.Count, row.Masquerades = run.Number, run.Protocol, run.Count, run.Masquerades
		rows = append(rows, row)
	}
	return rows
}

func unspecified(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
