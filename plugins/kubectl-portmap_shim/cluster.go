package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/kubeapi"
)

// agentLabel is on the pods of the manifest and of the chart, whatever their names.
const agentLabel = "app.kubernetes.io/component=portmap-shim-agent"

var errNoAgent = errors.New("no agent runs on this node")

// cluster is what both commands share.
type cluster struct {
	kubeconfig     clientcmd.ClientConfig
	agentNamespace string
	json           bool

	// started is true once the command line was accepted.
	started bool
	config  *rest.Config
	client  *rest.RESTClient
}

func (c *cluster) connect() (err error) {
	c.started = true
	if c.config, err = c.kubeconfig.ClientConfig(); err == nil {
		c.client, err = kubeapi.NewClient(*c.config)
	}
	return err
}

// agentsByNode takes a field selector, which may be empty.
func (c *cluster) agentsByNode(ctx context.Context, fields string) (map[string]*corev1.Pod, error) {
	var pods corev1.PodList
	err := c.client.Get().NamespaceIfScoped(c.agentNamespace, c.agentNamespace != "").Resource("pods").
		Param("labelSelector", agentLabel).Param("fieldSelector", fields).Do(ctx).Into(&pods)
	if err != nil {
		return nil, fmt.Errorf("looking for the agents: %w", err)
	}
	agents := map[string]*corev1.Pod{}
	for _, pod := range pods.Items {
		// During a roll-out a node may have two.
		isUp := pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil
		if isUp || agents[pod.Spec.NodeName] == nil {
			agents[pod.Spec.NodeName] = &pod
		}
	}
	return agents, nil
}

// run runs portmap-shim in an agent's pod. An exit status other than 0 is an exec.ExitError.
func (c *cluster) run(ctx context.Context, agent *corev1.Pod, args []string, stdout, stderr io.Writer) error {
	request := c.client.Post().Namespace(agent.Namespace).Resource("pods").Name(agent.Name).SubResource("exec").
		Param("container", "agent").Param("stdout", "true").Param("stderr", "true").Param("command", "/portmap-shim")
	for _, arg := range args {
		request.Param("command", arg)
	}

	executor, err := remotecommand.NewWebSocketExecutorForProtocols(c.config, http.MethodGet, request.URL().String(),
		"v5.channel.k8s.io", "v4.channel.k8s.io") // the second is for Kubernetes before 1.30
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: stdout, Stderr: stderr})
}
