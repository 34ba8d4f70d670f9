// Command manpages writes a man page for each command into a folder. It is a
// program of its own so that no plugin links the converter.
//
// It runs in the checkout. With SOURCE_DATE_EPOCH set, one commit always gives the same bytes.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/agent"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/cli"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: manpages FOLDER")
	}
	if err := write(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func write(dir string) error {
	wrapper, err := wrapperCommand()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for _, root := range []*cobra.Command{cli.Command(), agent.Command(), wrapper} {
		prepare(root)
		header := doc.GenManHeader{Section: "8", Source: "portmap-shim", Manual: "System Administration"}
		if err := doc.GenManTree(root, &header, dir); err != nil {
			return err
		}
	}
	return nil
}

// wrapperCommand describes iptables-shim, which takes the arguments of iptables and so has only a help text.
func wrapperCommand() (*cobra.Command, error) {
	help := exec.Command("go", "run", "github.com/portmap-shim/portmap-shim/plugins/iptables-shim", "--help")
	help.Stderr = os.Stderr
	text, err := help.Output()
	if err != nil {
		return nil, fmt.Errorf("asking iptables-shim for its help: %w", err)
	}
	return &cobra.Command{
		Use:                   "iptables-shim COMMAND [ARGUMENT...]",
		Short:                 "Give other programs an iptables that works",
		Long:                  string(text),
		DisableFlagsInUseLine: true,
	}, nil
}

var indented = regexp.MustCompile(`(?m)(^[ \t]+\S.*\n?)+`)

// prepare keeps the indented lines of each help text as they are, since the converter reads Markdown.
func prepare(command *cobra.Command) {
	command.DisableAutoGenTag = true
	command.Long = indented.ReplaceAllString(command.Long, "\n```\n$0\n```\n")
	for _, sub := range command.Commands() {
		// Each shell's page would only repeat what the packages do by themselves.
		sub.Hidden = sub.Hidden || sub.Name() == "completion"
		prepare(sub)
	}
}
