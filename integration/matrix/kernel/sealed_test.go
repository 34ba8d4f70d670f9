//go:build matrix

package kernel

import (
	"os"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// Only a reboot undoes modules_disabled, so this is one story, in the file that sorts last.
func TestWithoutModuleLoadingTheMissingModuleIsNamed(t *testing.T) {
	fresh(t, Legacy, nil, func(n *Node) {
		web := n.Pod("web")
		n.Sh("modprobe -a iptable_filter nft_ct xt_conntrack xt_nat xt_mark xt_MASQUERADE xt_addrtype xt_comment xt_multiport xt_tcpudp")
		n.Add(web, Config(pinned[Nftables]+`, "snat": false`), port80)
		n.Del(web)
		n.Must(os.WriteFile("/proc/sys/kernel/modules_disabled", []byte("1"), 0o644))

		for store, module := range map[Store]string{Legacy: "iptable_nat", IptablesNFT: "nft_compat", Nftables: "nft_masq"} {
			said := expectRefusal(n, web, network(n, pinned[store]), module)
			n.Contains(said, "modules_disabled")
			n.Lacks(said, "as root")
		}

		// The kernel has ip_tables with no nat table, and no ip6_tables at all.
		n.Sh("mkdir /opt/links; ln -s " + Wrapper + " /opt/links/iptables; ln -s " + Wrapper + " /opt/links/ip6tables")
		n.Sh("iptables-legacy -N KUBE-IPTABLES-HINT; iptables-legacy -A INPUT -j ACCEPT")
		for _, command := range []string{"iptables", "ip6tables"} {
			reply := n.Exec([]string{"/opt/links/" + command, "-t", "nat", "-N", "MINE"})
			if reply.Exit == 0 || reply.Took > 20*time.Second { // waiting for the lock takes a minute
				n.Errorf("a missing table should fail at once; after %s: %s", reply.Took, reply)
			}
			n.Lacks(reply.Stderr, "lock-timeout", "permission-denied")
		}

		keys := network(n, pinned[Nftables], `"snat": false`)
		Equal(n, "doctor's errors where the loaded modules are enough", doctor(n, "error"), "")
		n.Call(Status, nil, keys).OK()
		n.Add(web, keys, port80)
		n.Client.Expect(TCP(8080), "web:80")
	})
}
