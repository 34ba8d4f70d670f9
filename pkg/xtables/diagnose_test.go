package xtables

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

// The messages are those of iptables 1.8.9 on Debian's Linux 6.1.
func TestTheOneMissingModuleIsNamed(t *testing.T) {
	const refused = "modprobe: ERROR: could not insert 'ip_tables': Operation not permitted\n"
	for _, row := range []struct{ command, stderr, module string }{
		{"iptables", refused + "iptables v1.8.9 (legacy): can't initialize iptables table `nat': Resource temporarily unavailable", "ip_tables"},
		{"iptables", refused + "iptables-restore v1.8.9 (legacy): iptables-restore: unable to initialize table 'nat'", "ip_tables"},
		{"iptables", "iptables-restore v1.8.9 (legacy): iptables-restore: unable to initialize table 'raw'", "iptable_raw"},
		{"ip6tables", "can't initialize ip6tables table `nat': Table does not exist (do you need to insmod?)", "ip6table_nat"},
		{"iptables", "iptables: Failed to initialize nft: Protocol not supported", "nf_tables"},
		{"iptables", "Warning: Extension tcp revision 0 not supported, missing kernel module?\nCould not fetch rule set generation id: Invalid argument", "nf_tables"},
		{"iptables", "Warning: Extension DNAT revision 0 not supported, missing kernel module?\niptables-restore: line 3 failed", "xt_nat"},
		{"iptables", "Warning: Extension MASQUERADE revision 0 not supported, missing kernel module?", "xt_MASQUERADE"},
		{"iptables", `iptables-restore v1.8.9 (legacy): unknown option "--set-xmark"`, "xt_mark"},
		{"iptables", "iptables v1.8.9 (nf_tables):  CHAIN_ADD failed (No such file or directory): chain OUTPUT", "nft_chain_nat"},
	} {
		c := candidate{Binary: Binary{Path: "/sbin/" + row.command}, family: IPv4}
		if row.command == IPv6.Command() {
			c.family = IPv6
		}
		got := c.diagnose(Plain, Result{Status: 3, Stderr: []byte(row.stderr)}, nil)
		if got.Kind != cause.KernelUnsupported || !strings.Contains(got.Remedy, " "+row.module) {
			t.Errorf("%q: got %v, want %s", row.stderr, got, row.module)
		}
	}
}
