package main

import (
	"reflect"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

func TestParseArguments(t *testing.T) {
	words := strings.Fields
	for _, c := range []struct {
		tool xtables.Tool
		line string
		want arguments
	}{
		{xtables.Plain, "-t nat -S --wait", arguments{rest: words("-t nat -S")}},
		{xtables.Plain, "-w -W 1000 -S", arguments{rest: words("-S")}},
		{xtables.Plain, "-S -w 5 -W 1000", arguments{rest: words("-w 5 -W 1000 -S"), boundsItsWait: true}},
		{xtables.Plain, "--wait=5 -S", arguments{rest: words("--wait=5 -S"), boundsItsWait: true}},
		{xtables.Plain, "-w5 -S", arguments{rest: words("-w5 -S"), boundsItsWait: true}},
		{xtables.Plain, "-wnL", arguments{rest: words("-wnL")}},
		{xtables.Plain, "-A X -f -m comment --comment -w", arguments{rest: words("-A X -f -m comment --comment -w")}},
		{xtables.Restore, "-n -w", arguments{rest: words("-n"), readsStdin: true}},
		{xtables.Restore, "-T nat -w rules", arguments{rest: words("-T nat"), input: "rules", readsStdin: true}},
		{xtables.Restore, "--version", arguments{rest: words("--version")}},
		{xtables.Save, "-t nat -f out", arguments{rest: words("-t nat"), output: "out"}},
		{xtables.Save, "--file=out", arguments{output: "out"}},
		{xtables.Save, "-cf out", arguments{rest: words("-c"), output: "out"}},
		{xtables.Save, "-cfout", arguments{rest: words("-c"), output: "out"}},
		{xtables.Save, "--fi out --ta=nat", arguments{rest: words("--table=nat"), output: "out"}},
		{xtables.Restore, "-nT filter", arguments{rest: words("-n -T filter"), readsStdin: true}},
		{xtables.Restore, "--tab filter rules", arguments{rest: words("--table filter"), input: "rules", readsStdin: true}},
		{xtables.Restore, "one two", arguments{rest: words("one two")}},
		{xtables.Save, "-f", arguments{rest: words("-f")}},
	} {
		if got := parseArguments(c.tool, words(c.line)); !reflect.DeepEqual(got, c.want) {
			t.Errorf("iptables%s %s: got %+v, want %+v", c.tool, c.line, got, c.want)
		}
	}
}
