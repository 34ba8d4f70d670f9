package explain

import (
	"context"
	"fmt"
	"strings"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// hasUfw reports whether ufw is active in the chain's table. A ufw that was disabled leaves only its outer chains.
func (c *Checker) hasUfw(ctx context.Context, chain Chain) bool {
	return chain.Table == "filter" && c.hasChain(ctx, chain, "ufw-user-forward", "ufw6-user-forward")
}

// allowInUfw names the pod's address and port, because ufw sees a connection after its DNAT.
func (c *Checker) allowInUfw(ctx context.Context, r rule, m Mapping, at crossing) Remedy {
	if r.Store == hostport.Nftables || at.hook != trace.Forward || r.number > 0 && !strings.HasPrefix(r.Name, "ufw") || !c.hasUfw(ctx, r.Chain) {
		return Remedy{}
	}
	if strings.Contains(r.Name, "-before-") || at.reply {
		file := "/etc/ufw/before.rules"
		if m.PodIP.Is6() {
			file = "/etc/ufw/before6.rules"
		}
		return Remedy{"ufw loads this chain from " + file + ", ahead of what `ufw allow` adds; change it there, then run", []string{"ufw reload"}}
	}
	command := "ufw route prepend allow"
	// ufw skips a rule that differs from an existing one only in its action, so this one differs in the interface too.
	if route, err := routeTo(m.PodIP, nil); err == nil && r.number > 0 && r.Out == "" && strings.Contains(r.Name, "-user-") {
		command += " out on " + shellWord(c.name(route.LinkIndex))
	}
	advice := "ufw owns this chain, and sees the pod's address and port, not the host port. Use the pods' subnet if the rule should outlast this pod"
	if m.Protocol == hostport.SCTP {
		return Remedy{advice + ". ufw knows no SCTP, so this opens all the pod's ports", []string{fmt.Sprintf("%s to %s", command, m.PodIP)}}
	}
	return Remedy{advice, []string{fmt.Sprintf("%s proto %s to %s port %d", command, m.Protocol, m.PodIP, m.ContainerPort)}}
}
