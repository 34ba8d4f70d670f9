package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkPorts makes explain's checks for every mapped port, but for those that need a client.
func (e *examiner) checkPorts(ctx context.Context) {
	checker, err := explain.NewChecker(ctx, e.Node)
	if err != nil {
		e.findCause(UnreadableRules, Error, "", err)
		return
	}
	defer checker.Close()
	rows := slices.DeleteFunc(slices.Clone(e.Rows), func(row inventory.Row) bool {
		return row.Standby || row.Rules == nil || row.Of.Busy || row.State != inventory.Live && row.State != inventory.Unknown
	})
	e.checkHostSockets(checker, e.checkRows(checker, rows))
	if len(rows) == 0 {
		for _, step := range checker.CheckNode() {
			e.findStep(step, Warning) // the first pod's plugins may open the way
		}
	}
	for _, cached := range netconf.ReadCache(e.Node.Host) {
		if step := explain.CheckResult(cached); step.Code != "" && cached.Runs && cached.List.MapsPorts() {
			e.find(NoPodAddress, Error, step.Evidence(), step.Remedy(), explain.RowsOf(cached)...)
		}
	}
}

// checkRows returns the rows that no other rule takes. It is lenient with a pod's sockets and routes: runtimes
// map both families, some both protocols, and each network, whatever the pod serves and wherever the network leads.
func (e *examiner) checkRows(checker *explain.Checker, rows []inventory.Row) (reached []inventory.Row) {
	steps := make([][]explain.Step, len(rows))
	listens, answersOn := map[string]bool{}, map[string]string{}
	for i, row := range rows {
		steps[i] = checker.Check(row)
		for _, step := range steps[i] {
			if step.Name == explain.SocketStep && step.Code == "" {
				listens[row.Container] = true
			}
			if step.Name == explain.WayBackStep && step.Status == explain.Pass {
				answersOn[row.Container] = row.Network
			}
		}
		if !slices.ContainsFunc(steps[i], func(step explain.Step) bool { return step.Code == explain.Diverted }) {
			reached = append(reached, row)
		}
	}
	for i, row := range rows {
		for _, step := range steps[i] {
			switch network, answers := answersOn[row.Container]; {
			case step.Code == explain.NotListening && listens[row.Container]:
			case step.Name == explain.WayBackStep && answers && network != row.Network:
			case step.Code == explain.Unreachable && row.State != inventory.Live:
			default:
				e.findStep(step, severityOf(step, row), row)
			}
		}
	}
	return reached
}

// severityOf is an error only for a port that is dead, through a fault that its pod cannot mend by starting up.
func severityOf(step explain.Step, row inventory.Row) Severity {
	switch step.Code {
	case explain.NotListening:
		return Warning
	case explain.Unreachable:
		return errorIf(step.Name == explain.RouteStep)
	case explain.AddressMissing:
		return errorIf(row.State == inventory.Live)
	}
	return errorIf(step.Status == explain.Fail)
}

// findStep makes a finding of one of explain's verdicts, which have the same names but for one.
func (e *examiner) findStep(step explain.Step, severity Severity, ports ...inventory.Row) {
	code := Code(step.Code)
	switch step.Code {
	case "", explain.NoMapping:
		return
	case explain.Dropped:
		code = ForwardDrop
	}
	e.find(code, severity, step.Evidence(), step.Remedy(), ports...)
}

// portHolders are the programs that bind a pod's host port only to reserve it.
var portHolders = []string{"conmon", "podman", "rootlessport", "nerdctl", "sleep", "crio", "kubelet", "cri-dockerd"}

func (e *examiner) checkHostSockets(checker *explain.Checker, rows []inventory.Row) {
	var sockets []explain.Socket
	takers := map[explain.Socket]inventory.Row{}
	for _, row := range rows {
		for _, socket := range checker.HostSockets(row) {
			if _, known := takers[socket]; !known {
				sockets, takers[socket] = append(sockets, socket), row
			}
		}
	}
	holders := explain.Holders(sockets...)
	for _, socket := range sockets {
		holder, taker := holders[socket.Inode], takers[socket]
		evidence := fmt.Sprintf("%s listens on %s on the node, but %s has that host port and takes its new connections",
			holder, socket, taker.Owner)
		isSSH := strings.HasPrefix(holder.Name, "sshd") || holder.Name == "dropbear" ||
			socket.Port() == 22 && socket.Protocol == hostport.TCP
		switch {
		case slices.Contains(portHolders, holder.Name):
		case isSSH:
			e.find(HostPortInUse, Error, "NEW SSH LOGINS GO TO A POD: "+evidence,
				"keep this session open, and delete the pod or give it another host port", taker)
		default:
			e.find(HostPortInUse, Warning, evidence,
				"give the pod another host port, or a hostIP that the daemon does not use", taker)
		}
	}
}
