package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/exec"
)

// targetPattern matches [pod/]POD[:PORT[/PROTOCOL]].
var targetPattern = regexp.MustCompile(`^(?:pods?/)?([^:/]+)(?::([1-9]\d{0,4})(?:/((?i)tcp|udp|sctp))?)?$`)

// target is a pod, and which of its ports to explain; empty means any.
type target struct{ pod, port, protocol string }

func explainCommand(c *cluster) *cobra.Command {
	command := &cobra.Command{
		Use:   "explain POD[:PORT[/PROTOCOL]]",
		Short: "Say why a pod's host ports work or do not",
		Long: `Run explain on the pod's node, for each host port of the pod in turn. PORT selects
one, by its hostPort or its containerPort.

Exit status: 0 if every verdict is ok, 1 for any other, 2 for bad usage.`,
		Example: `  kubectl portmap-shim explain -n shop front
  kubectl portmap-shim explain dns:53/udp --wait 60s --from 198.51.100.7`,
		Args: cobra.ExactArgs(1),
	}
	flags := command.Flags()
	flags.Duration("wait", 0, "wait up to this `duration` for a connection to trace")
	flags.IP("from", nil, "the `address` of the client to follow")
	command.RunE = func(command *cobra.Command, args []string) error {
		parts := targetPattern.FindStringSubmatch(args[0])
		if parts == nil {
			return fmt.Errorf("%q must be like front, front:8080 or dns:53/udp", args[0])
		}
		remoteArgs := []string{"explain"}
		for _, name := range []string{"wait", "from", "json"} {
			if flag := flags.Lookup(name); flag.Changed {
				remoteArgs = append(remoteArgs, "--"+name+"="+flag.Value.String())
			}
		}
		if err := c.connect(); err != nil {
			return err
		}
		return c.explain(command.Context(), target{parts[1], parts[2], strings.ToLower(parts[3])}, remoteArgs)
	}
	return command
}

func (c *cluster) explain(ctx context.Context, t target, args []string) error {
	namespace, _, err := c.kubeconfig.Namespace()
	if err != nil {
		return err
	}
	var pod corev1.Pod
	if err := c.client.Get().Namespace(namespace).Resource("pods").Name(t.pod).Do(ctx).Into(&pod); err != nil {
		return err
	}
	ports, err := t.hostPorts(&pod)
	if err != nil {
		return fmt.Errorf("pod %s/%s %w", namespace, t.pod, err)
	}
	node := pod.Spec.NodeName
	agents, err := c.agentsByNode(ctx, "spec.nodeName="+node)
	if err != nil {
		return err
	}
	if agents[node] == nil {
		return fmt.Errorf("node %s: %w", node, errNoAgent)
	}

	var outcome error
	for _, port := range ports {
		if !c.json {
			fmt.Printf("== Host port %s on node %s\n", port, node)
		}
		err := c.run(ctx, agents[node], append(args, port), os.Stdout, os.Stderr)
		if _, hasExited := errors.AsType[exec.ExitError](err); hasExited {
			outcome = errReported
		} else if err != nil {
			return fmt.Errorf("the agent on node %s does not answer: %w", node, err)
		}
	}
	return outcome
}

// hostPorts returns the selected ports as `portmap-shim explain` takes them. Its errors follow the pod's name.
func (t target) hostPorts(pod *corev1.Pod) (ports []string, err error) {
	switch phase := pod.Status.Phase; {
	case pod.Spec.HostNetwork:
		return nil, errors.New("uses the node's network, so its ports are not mapped")
	case pod.Spec.NodeName == "":
		return nil, errors.New("is on no node yet; `kubectl describe pod` says why")
	case phase == corev1.PodSucceeded || phase == corev1.PodFailed:
		return nil, errors.New("has ended")
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, port := range container.Ports {
			address, protocol := fmt.Sprint(port.HostPort), strings.ToLower(string(port.Protocol))
			hasNumber := t.port == "" || t.port == address || t.port == fmt.Sprint(port.ContainerPort)
			hasProtocol := t.protocol == "" || t.protocol == protocol
			if port.HostIP != "" {
				address = net.JoinHostPort(port.HostIP, address)
			}
			if port.HostPort != 0 && hasNumber && hasProtocol {
				ports = append(ports, address+"/"+protocol)
			}
		}
	}
	if ports == nil {
		return nil, errors.New(strings.Trim("has no host port "+t.port+"/"+t.protocol, " /"))
	}
	return ports, nil
}
