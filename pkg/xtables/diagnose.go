package xtables

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/proc"
)

const nftablesModule = "nf_tables"

// extensionModules has those that are not "xt_" and the extension's name.
var extensionModules = map[string]string{
	"DNAT": "xt_nat", "SNAT": "xt_nat", "--to-destination": "xt_nat",
	"MARK": "xt_mark", "--set-xmark": "xt_mark", "CONNMARK": "xt_connmark",
	"tcp": "xt_tcpudp", "udp": "xt_tcpudp",
}

// diagnose adds to classify what only this process and the kernel can tell.
func (c *candidate) diagnose(tool Tool, result Result, startErr error) *cause.Error {
	name := c.name(tool)
	failure := classify(name, result, startErr)
	// iptables-legacy says "Resource temporarily unavailable" of a busy table, and also of one whose module cannot load.
	if table := tableIn(result); failure.Kind == cause.LockTimeout && table != "" {
		loaded, err := netfilter.LegacyTables(c.family)
		if err == nil && !slices.Contains(loaded, table) || moduleIn(result) != "" {
			failure = cause.New(cause.KernelUnsupported, name+" needs a table that the kernel lacks").WithRemedy(loadModule)
		}
	}
	switch module := c.missingModule(result); {
	case failure.Kind != cause.KernelUnsupported:
	// In legacy mode a restore says of a missing capability what it says of a missing table.
	case c.Mode == Legacy && !proc.HasCapability(unix.CAP_NET_ADMIN):
		return cause.New(cause.PermissionDenied, name+" needs CAP_NET_ADMIN")
	case c.Mode == Legacy && !proc.HasCapability(unix.CAP_NET_RAW):
		return cause.New(cause.PermissionDenied, name+" needs CAP_NET_RAW")
	case module != "":
		advice := cause.Of(netfilter.MissingModule(module, "iptables")).Remedy
		if module == nftablesModule {
			advice += ", or use iptables-legacy"
		}
		failure.Remedy = strings.Replace(failure.Remedy, loadModule, advice, 1)
	}
	return failure
}

// missingModule names the kernel module whose absence the output shows, if it shows one.
func (c *candidate) missingModule(result Result) string {
	stderr, prefix := string(result.Stderr), strings.TrimSuffix(c.family.Command(), "ables")
	extension := submatch(result, "(?:Extension |Couldn't load match `|unknown option \")([\\w-]+)")
	switch table := tableIn(result); {
	case strings.Contains(stderr, "Failed to initialize nft"), strings.Contains(stderr, "generation id: Invalid argument"):
		return nftablesModule
	case strings.Contains(stderr, "Address family not supported"):
		return ""
	case table != "":
		return cmp.Or(moduleIn(result), prefix+"able_"+table)
	case extension == "REJECT":
		return prefix + "_REJECT"
	case extension != "":
		return cmp.Or(extensionModules[extension], "xt_"+extension)
	case strings.Contains(stderr, "CHAIN_ADD failed (No such file or directory)"):
		return "nft_chain_nat"
	}
	return ""
}

func tableIn(result Result) string {
	return submatch(result, "initialize (?:ip6?tables )?table [`'](\\w+)'")
}

func moduleIn(result Result) string { return submatch(result, `could not insert '(\w+)'`) }

// submatch compiles its expression on each use, so that a call that succeeds never pays for it.
func submatch(result Result, expression string) string {
	if match := regexp.MustCompile(expression).FindSubmatch(result.Stderr); match != nil {
		return string(match[1])
	}
	return ""
}
