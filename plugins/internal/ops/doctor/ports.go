package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkPorts makes explain's checks for every mapped port, but for those that need a packet.
func (e *examiner) checkPorts(ctx context.Context, inv *inventory.Inventory) {
	checker, err := explain.NewChecker(e.node)
	if err != nil {
		e.findCause(UnreadableRules, Error, "", err)
		return
	}
	mappings := slices.DeleteFunc(explain.Mappings(inv), func(m explain.Mapping) bool { return m.State != inventory.Live && m.State != inventory.Unknown })
	e.checkPods(checker, mappings)
	e.checkHostSockets(checker, mappings)
	e.checkResults()

	// With no pod yet these only warn, since the first pod's plugins may open the way.
	severity := errorIf(len(mappings) > 0)
	if len(mappings) == 0 {
		mappings = []explain.Mapping{{Row: inventory.Row{HostIP: netip.IPv4Unspecified(), Protocol: hostport.TCP}}}
	}
	for _, m := range mappings {
		e.findStep(ForwardingOff, severity, checker.CheckForwarding(m), explain.ForwardingOff)
	}
	e.checkPolicies(ctx, checker, mappings, severity)
}

// findStep makes a finding of a step that has one of explain's verdicts.
func (e *examiner) findStep(code Code, severity Severity, step explain.Step, verdict explain.Code) {
	if step.Verdict == nil || step.Verdict.Code != verdict {
		return
	}
	if step.Status != explain.Fail {
		severity = Warning
	}
	e.find(code, severity, step.Verdict.Evidence(), step.Verdict.Remedy.String())
}

// checkPods enters each pod's namespace once.
func (e *examiner) checkPods(checker *explain.Checker, mappings []explain.Mapping) {
	var namespaces []string
	byNetns := map[string][]explain.Mapping{}
	for _, m := range mappings {
		address := checker.CheckAddress(m)
		e.findStep(AddressMissing, errorIf(m.State == inventory.Live), address, explain.AddressMissing)
		e.findStep(Unreachable, Warning, address, explain.Unreachable)
		if m.State == inventory.Live {
			if byNetns[m.Netns] == nil {
				namespaces = append(namespaces, m.Netns)
			}
			byNetns[m.Netns] = append(byNetns[m.Netns], m)
		}
	}
	for _, netns := range namespaces {
		pod := checker.OpenPod(netns)
		e.checkPod(checker, pod, byNetns[netns])
		pod.Close()
	}
}

// checkPod wants a socket for only one of the mappings. Runtimes map both
// families, and some both protocols, whatever the pod serves.
func (e *examiner) checkPod(checker *explain.Checker, pod *explain.Pod, mappings []explain.Mapping) {
	var silent []explain.Step
	var routed []explain.Mapping
	for _, m := range mappings {
		if pod.Lost(m.PodIP) {
			return
		}
		route := checker.CheckRoute(m, pod)
		e.findStep(Unreachable, Error, route, explain.Unreachable)
		if route.Verdict == nil {
			routed = append(routed, m)
		}
		if socket := pod.CheckSocket(m); socket.Status == explain.Fail {
			silent = append(silent, socket)
		}
	}
	if len(silent) == len(mappings) {
		e.findStep(NotListening, Warning, silent[0], explain.NotListening)
	}
	e.checkWaysBack(checker, pod, routed)
}

// checkWaysBack excuses a network with no way back if another network has one. Runtimes
// map the ports on each network, also on one that is not meant to lead off the node.
func (e *examiner) checkWaysBack(checker *explain.Checker, pod *explain.Pod, mappings []explain.Mapping) {
	type way struct{ hostIP, podIP netip.Addr }
	seen := map[way]bool{}
	mappings = slices.DeleteFunc(mappings, func(m explain.Mapping) bool {
		again := seen[way{m.HostIP, m.PodIP}]
		seen[way{m.HostIP, m.PodIP}] = true
		return again
	})
	steps := make([]explain.Step, len(mappings))
	var answering []string
	for i, m := range mappings {
		if steps[i] = checker.CheckAnyWayBack(m, pod); steps[i].Status == explain.Pass {
			answering = append(answering, m.Network)
		}
	}
	for i, m := range mappings {
		if answering == nil || slices.Contains(answering, m.Network) {
			e.findStep(Unreachable, Warning, steps[i], explain.Unreachable)
		}
	}
}

// portHolders are the programs that bind a pod's host port only to reserve it.
func portHolders() []string {
	return []string{"conmon", "podman", "rootlessport", "nerdctl", "sleep", "crio", "kubelet", "cri-dockerd"}
}

func (e *examiner) checkHostSockets(checker *explain.Checker, mappings []explain.Mapping) {
	var sockets []explain.Socket
	takers := map[explain.Socket]inventory.Owner{}
	for _, m := range mappings {
		for _, socket := range checker.HostSockets(m) {
			if _, known := takers[socket]; !known {
				sockets, takers[socket] = append(sockets, socket), m.Owner
			}
		}
	}
	holders := explain.Holders(sockets...)
	for _, socket := range sockets {
		holder := holders[socket.Inode]
		evidence := fmt.Sprintf("%s listens on %s on the node, but %s has that host port and takes its new connections", holder, socket, takers[socket])
		switch {
		case slices.Contains(portHolders(), holder.Name):
		case strings.HasPrefix(holder.Name, "sshd") || holder.Name == "dropbear" || socket.Port() == 22 && socket.Protocol == hostport.TCP:
			e.find(HostPortInUse, Error, "NEW SSH LOGINS GO TO A POD: "+evidence, "keep this session open, and delete the pod or give it another host port")
		default:
			e.find(HostPortInUse, Warning, evidence, "give the pod another host port, or a hostIP that the daemon does not use")
		}
	}
}

// checkResults finds pods whose ADD succeeded with ports that lead nowhere.
func (e *examiner) checkResults() {
	for _, cached := range netconf.ReadCache(e.node.Host) {
		if reason := explain.UnusableResult(cached); reason != "" && cached.Runs && cached.List.MapsPorts() {
			owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod}
			e.find(NoPodAddress, Error, fmt.Sprintf("%s on network %s asked for host ports, but %s", owner, cached.Network, reason), explain.UnusableResultRemedy)
		}
	}
}

// checkPolicies has one finding for each chain, however many pods it blocks.
func (e *examiner) checkPolicies(ctx context.Context, checker *explain.Checker, mappings []explain.Mapping, severity Severity) {
	var blocks []explain.Block
	blocked := map[explain.Block][]explain.Mapping{}
	for _, m := range mappings {
		for _, block := range checker.Blocks(ctx, m) {
			if blocked[block] == nil {
				blocks = append(blocks, block)
			}
			blocked[block] = append(blocked[block], m)
		}
	}
	for _, block := range blocks {
		var pods []string
		for _, m := range blocked[block] {
			if m.PodIP.IsValid() {
				pods = append(pods, fmt.Sprintf("%s at %s", m.Owner, netip.AddrPortFrom(m.PodIP, m.ContainerPort)))
			} else {
				pods = append(pods, "a pod")
			}
		}
		severity, rules := severity, "no rule accepts a new connection"
		if block.Partial {
			severity, rules = Warning, "its rules accept only certain clients' connections"
		}
		e.find(ForwardDrop, severity, fmt.Sprintf("the policy of %s is to drop, and %s to %s", block.Chain, rules, inventory.Some(pods)),
			checker.AllowAll(ctx, block.Chain, blocked[block]).String())
	}
}
