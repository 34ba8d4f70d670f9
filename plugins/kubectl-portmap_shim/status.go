package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"golang.org/x/term"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/cli-runtime/pkg/printers"
)

// parallelNodes is how many nodes are asked at a time.
const parallelNodes = 50

// nodeStatus takes its release, mappings and findings from the JSON of `portmap-shim doctor`.
type nodeStatus struct {
	Node string `json:"node"`
	// Agent is the pod's namespace and name.
	Agent    string    `json:"agent"`
	Release  string    `json:"release"`
	Mappings int       `json:"mappings"`
	Findings []finding `json:"findings"`
	// Error is why the node gave no report.
	Error string `json:"error,omitempty"`
}

type finding struct {
	Code     string `json:"code"`
	Severity string `json:"severity"`
	Evidence string `json:"evidence"`
	Remedy   string `json:"remedy"`
}

func (s nodeStatus) isFailing() bool {
	return s.Error != "" || len(s.Findings) > 0 && s.Findings[0].Severity == "error" // doctor lists errors first
}

// rank puts the failing nodes first, and then those with warnings.
func (s nodeStatus) rank() int {
	if s.isFailing() {
		return 2
	}
	return min(len(s.Findings), 1)
}

func statusCommand(c *cluster) *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Say what is wrong with the host ports of each node",
		Long: `Run doctor on every node, and list the nodes with trouble first.

Exit status: 1 if a node has an error or gives no answer, 2 for bad usage, and otherwise 0.`,
		Args: cobra.NoArgs,
	}
	selector := command.Flags().StringP("selector", "l", "kubernetes.io/os=linux", "ask the nodes with these `labels`")
	timeout := command.Flags().Duration("timeout", 30*time.Second, "wait this `duration` for each node")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if *timeout <= 0 {
			return errors.New("--timeout must be above zero, such as 30s")
		}
		if err := c.connect(); err != nil {
			return err
		}
		statuses, err := c.askNodes(command.Context(), *selector, *timeout)
		if err != nil {
			return err
		}
		slices.SortFunc(statuses, func(a, b nodeStatus) int {
			return cmp.Or(b.rank()-a.rank(), cmp.Compare(a.Node, b.Node))
		})
		if c.json {
			encoder := json.NewEncoder(os.Stdout)
			encoder.SetIndent("", "  ")
			err = encoder.Encode(map[string][]nodeStatus{"nodes": statuses})
		} else {
			printStatuses(statuses)
		}
		if err == nil && statuses[0].isFailing() {
			return errReported
		}
		return err
	}
	return command
}

// askNodes returns at least one node.
func (c *cluster) askNodes(ctx context.Context, selector string, timeout time.Duration) ([]nodeStatus, error) {
	var nodes corev1.NodeList
	if err := c.client.Get().Resource("nodes").Param("labelSelector", selector).Do(ctx).Into(&nodes); err != nil {
		return nil, err
	}
	if len(nodes.Items) == 0 {
		return nil, fmt.Errorf("no node has the labels %q", selector)
	}
	agents, err := c.agentsByNode(ctx, "")
	if err != nil {
		return nil, err
	}

	statuses := make([]nodeStatus, len(nodes.Items))
	var asked atomic.Int32
	var group errgroup.Group
	group.SetLimit(parallelNodes)
	for i, node := range nodes.Items {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			statuses[i] = nodeStatus{Node: node.Name, Findings: []finding{}}
			if err := c.askAgent(ctx, agents[node.Name], &statuses[i]); err != nil {
				statuses[i].Error = err.Error()
			}
			showProgress(fmt.Sprintf("Asked %d of %d nodes", asked.Add(1), len(statuses)))
			return nil
		})
	}
	defer showProgress("")
	return statuses, group.Wait()
}

func (c *cluster) askAgent(ctx context.Context, agent *corev1.Pod, status *nodeStatus) error {
	if agent == nil {
		return errNoAgent
	}
	status.Agent = agent.Namespace + "/" + agent.Name
	var stdout, stderr bytes.Buffer
	err := c.run(ctx, agent, []string{"doctor", "--json"}, &stdout, &stderr)
	if deadline, _ := ctx.Deadline(); time.Now().After(deadline) {
		return errors.New("the agent does not answer within --timeout")
	}
	// doctor exits 1 with its report if it finds an error.
	if malformed := json.Unmarshal(stdout.Bytes(), status); malformed != nil {
		return fmt.Errorf("the agent does not answer: %w %s", cmp.Or(err, malformed), bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}

// showProgress writes over the line that it wrote before.
func showProgress(text string) {
	if term.IsTerminal(int(os.Stderr.Fd())) {
		fmt.Fprintf(os.Stderr, "\r%-40s\r", text)
	}
}

// printStatuses follows the table with the first example of each kind of trouble.
func printStatuses(statuses []nodeStatus) {
	table := printers.GetNewTabWriter(os.Stdout)
	fmt.Fprintln(table, "NODE\tAGENT\tRELEASE\tMAPPINGS\tFINDINGS")
	var examples strings.Builder
	hasExample := map[string]bool{}
	for _, s := range statuses {
		var codes []string
		for _, f := range s.Findings {
			if !slices.Contains(codes, f.Code) {
				codes = append(codes, f.Code)
			}
			if !hasExample[f.Code] {
				hasExample[f.Code] = true
				fmt.Fprintf(&examples, "\n%s %s on %s\n  %s\n  Remedy: %s\n",
					f.Severity, f.Code, s.Node, f.Evidence, f.Remedy)
			}
		}
		row := fmt.Sprintf("%s\t%d\t%s", s.Release, s.Mappings, cmp.Or(strings.Join(codes, ","), "none"))
		if s.Error != "" {
			row = "-\t-\t" + strings.Join(strings.Fields(s.Error), " ")
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", s.Node, cmp.Or(s.Agent, "-"), printers.EscapeTerminal(row))
	}
	table.Flush()
	fmt.Print(printers.EscapeTerminal(examples.String()))
}
