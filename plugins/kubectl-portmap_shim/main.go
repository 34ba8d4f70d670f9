// Command kubectl-portmap_shim is `kubectl portmap-shim`. It runs portmap-shim's commands
// in the agents' pods. It imports nothing of the node's code, which builds only for Linux.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/printers"
	"k8s.io/client-go/tools/clientcmd"
)

// version is set by scripts/build.sh.
var version = "unknown"

// errReported ends a command that has printed its trouble itself.
var errReported = errors.New("reported")

func main() {
	var c cluster
	command, err := newCommand(&c).ExecuteC()
	switch {
	case err == nil:
		return
	case !c.started:
		fmt.Fprintf(os.Stderr, "error: %s\nRun '%s --help' for usage.\n", err, command.CommandPath())
		os.Exit(2)
	case !errors.Is(err, errReported):
		fmt.Fprintln(os.Stderr, "error:", printers.EscapeTerminal(err.Error()))
	}
	os.Exit(1)
}

func newCommand(c *cluster) *cobra.Command {
	root := &cobra.Command{
		Use:               "kubectl-portmap_shim",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl portmap-shim"},
		Short:             "Look after the host ports of a cluster",
		Version:           version,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		SilenceErrors:     true,
		SilenceUsage:      true,
	}
	flags := root.PersistentFlags()
	flags.BoolVar(&c.json, "json", false, "print JSON")
	flags.StringVar(&c.agentNamespace, "agent-namespace", "", "look for the agents in this `namespace` only")

	// cli-runtime's ConfigFlags has the same flags, but links every API group and kustomize.
	files := clientcmd.NewDefaultClientConfigLoadingRules()
	flags.StringVar(&files.ExplicitPath, "kubeconfig", "", "the kubeconfig `file` to use")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	var overrides clientcmd.ConfigOverrides
	clientcmd.BindOverrideFlags(&overrides, flags, names)
	c.kubeconfig = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, &overrides)

	root.AddCommand(statusCommand(c), explainCommand(c))
	return root
}
